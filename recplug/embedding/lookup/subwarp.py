"""Which of FBGEMM's two CUDA forward kernels looks a table up. docs/config.md has the rule, under Kernels."""

from typing import NamedTuple

_COLUMNS_PER_WARP = 128
_NARROW_CHUNK = 64
_SHORT_BAG = 8


class Kernel(NamedTuple):
    v2: bool
    reason: str

    @property
    def name(self) -> str:
        return "v2" if self.v2 else "v1"


def choose_kernel(
    setting: str, *, device_type: str, fused: bool, weighted: bool, width: int, pooling_factor: float | None
) -> Kernel:
    """`width` is that of the table's shards, and `fused` says whether a fused, pooled TBE holds them."""
    last_chunk = (width - 1) % _COLUMNS_PER_WARP + 1
    if setting == "never":
        return Kernel(False, "subwarp is never")
    if not fused:
        return Kernel(False, "v2 serves only sharded, pooled tables")
    if weighted:
        return Kernel(False, "subwarps serve only unweighted bags")
    if setting == "always":
        return Kernel(True, "subwarp is always")
    if device_type != "cuda":
        return Kernel(False, "subwarps need CUDA")
    if last_chunk > _NARROW_CHUNK:
        return Kernel(False, f"a last chunk of {last_chunk} columns fills a warp")
    if pooling_factor is None:
        return Kernel(False, "no pooling_factor is declared or measured")
    if pooling_factor <= _SHORT_BAG:
        return Kernel(False, f"bags of {pooling_factor:g} are too short")
    return Kernel(True, f"a last chunk of {last_chunk} columns, and bags of {pooling_factor:g}")
