"""Times recplug beside stock TorchRec. docs/performance.md describes the method."""
