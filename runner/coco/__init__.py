"""Reads COCO's annotations and results, and scores them. Nothing here imports torch."""
