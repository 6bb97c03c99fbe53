"""Reads the data sets that the runner downloads or generates."""
