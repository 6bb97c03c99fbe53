"""The formats of boxes, masks and keypoints."""
