"""Reads tables of labels."""
