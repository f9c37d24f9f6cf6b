"""Checks and mends the install of torch, FBGEMM and TorchRec. Only processes of its own import them."""
