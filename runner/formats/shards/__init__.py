"""Images that lie inside tars and Parquet files."""
