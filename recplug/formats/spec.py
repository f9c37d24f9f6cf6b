"""What each wire format is called, and how many bytes it takes. Imports no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from recplug.errors import ConfigError, did_you_mean

FormatName = Literal["fp32", "fp16", "bf16", "mx4", "mx8"]
GroupSize = Literal[8, 16, 32]

FORMAT_NAMES: tuple[str, ...] = get_args(FormatName)
GROUP_SIZES: tuple[int, ...] = get_args(GroupSize)
_VALUE_BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "mx4": 4, "mx8": 8}


@dataclass(frozen=True)
class WireFormat:
    name: str = "fp32"
    group_size: int = 32

    def __post_init__(self) -> None:
        if self.name not in FORMAT_NAMES:
            raise ConfigError(f"unknown format {self.name!r}; {did_you_mean(str(self.name), FORMAT_NAMES)}")
        if self.group_size not in GROUP_SIZES:
            raise ConfigError(f"group_size must be 8, 16 or 32, not {self.group_size!r}")

    @property
    def kind(self) -> int:
        """The number by which kernels know the format."""
        return FORMAT_NAMES.index(self.name)

    @property
    def grouped(self) -> bool:
        """Whether the values of a group share a scale byte."""
        return self.name.startswith("mx")

    @property
    def alignment(self) -> int:
        """A block in this format starts at a multiple of this many bytes."""
        return max(_VALUE_BITS[self.name] // 8, 1)

    def padded_width(self, width: int) -> int:
        """`width` rounded up to whole groups."""
        return -(-width // self.group_size) * self.group_size if self.grouped else width

    def padded_row_bytes(self, width: int) -> int:
        """The bytes of a row of whole groups, as `encode` gives it."""
        return self.row_bytes(self.padded_width(width))

    def row_bytes(self, width: int) -> int:
        """The bytes of a row in the exchange, where a short last group goes without the codes of its padding."""
        scales = -(-width // self.group_size) if self.grouped else 0
        return -(-width * _VALUE_BITS[self.name] // 8) + scales
