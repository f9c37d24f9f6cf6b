"""Programs built on the plugin: training a DLRM, and benchmarks."""
