"""A package for each kind of label, with its task, split, dataset, advice, drawings and export.

The modules beside the packages hold the interfaces, and what several kinds share.
"""
