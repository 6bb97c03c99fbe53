"""Estimates and decisions from scores. It imports no torch and writes no prose."""
