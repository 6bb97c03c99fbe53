"""One module for each format. A reader turns its files into splits, and says what it noticed."""
