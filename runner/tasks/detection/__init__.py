"""Labels of the kind `objects`: boxes, with optional masks or keypoints."""
