"""The tensor weighted average (TWA). It is independent of sharding."""
