"""Comparisons of runs, as tables, charts, pages, LaTeX and a W&B workspace."""
