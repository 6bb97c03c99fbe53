"""Labels of the kind `tags`: any number of classes for each image."""
