"""Labels of the kind `class`: exactly one class for each image."""
