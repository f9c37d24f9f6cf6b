"""The third stage of a step: return the rows to the ranks that requested them."""
