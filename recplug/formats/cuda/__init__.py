"""The CUDA kernels, in Triton. Only `schedule` can be imported without it."""
