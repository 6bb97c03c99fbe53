"""Holds the readers, which turn the files of a data set into splits.

A reader is a function that fills a `SourceBuilder` (builder.py), which lists the files and collects the warnings. Each
family extends that class: `LabelRows` in tables/, and `BoxBuilder` in boxes/. All readers take their splits from
split_finding.py, their columns from tables/columns.py and their images from finder.py. recognition.py chooses a reader.
"""
