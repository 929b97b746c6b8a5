"""Files to prepared Parquet to batches. Knows nothing of models."""
