"""The CPU kernels: Numba loops around explicit LLVM vectors, which LLVM lowers to the host's SIMD."""
