"""Sharders, and the sharded collections that they build."""
