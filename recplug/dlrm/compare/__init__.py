"""What a lossy wire format costs in accuracy. docs/accuracy.md describes the method."""
