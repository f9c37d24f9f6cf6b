"""recplug's own lookup and backward on CPU, on the TBE's weights and state."""
