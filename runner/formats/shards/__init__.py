"""Reads images that lie inside tars and Parquet files."""
