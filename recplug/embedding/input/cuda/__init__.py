"""The input dist's Triton kernels. Each has its plain-torch reference in the file of the same name above."""
