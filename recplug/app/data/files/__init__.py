"""Tables in text, JSON Lines and Parquet, read a block at a time. It knows nothing of samples, and imports no torch."""
