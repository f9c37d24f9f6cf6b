"""Checkpoints that load under any plan. docs/checkpoints.md describes the format."""
