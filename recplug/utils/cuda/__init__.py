"""Triton kernels for runs of a 1-D tensor, and what the input dist's kernels share with them."""
