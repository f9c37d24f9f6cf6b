"""Wire formats and their kernels. Nothing here imports TorchRec."""
