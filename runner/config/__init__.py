"""From YAML and overrides to checked, plain settings. Nothing here imports torch."""
