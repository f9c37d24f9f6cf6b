"""Tables in text and Parquet files, read a block at a time. It knows nothing of samples, and imports no torch."""
