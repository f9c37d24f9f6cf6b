"""Each kernel's entry and plain-torch reference. cpu/ has its Numba form under the same name, and cuda/ Triton's."""
