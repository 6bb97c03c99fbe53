"""Readers: the files of a data set become splits."""
