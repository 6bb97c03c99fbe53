"""The COCO format: reading annotations and results, and scoring. Nothing here imports torch."""
