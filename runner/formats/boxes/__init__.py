"""Reads the formats of boxes, masks and keypoints."""
