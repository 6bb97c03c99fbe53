"""Carries out one piece of work on a run's directory: training it, checking it, scoring it."""
