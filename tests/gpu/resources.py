"""Compiles the kernels that the bandwidth check times, and prints their registers, spills and accesses."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple
from unittest.mock import patch

from recplug.utils import devices
from tests.gpu import bandwidth
from tests.triton_tools import compiled, launches_of

CAPABILITIES = 80, 90
MOST_REGISTERS = 128  # so that at least 16 warps share a multiprocessor


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    loads: dict  # for each width in bytes, the number of such instructions
    stores: dict


def resources_of(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name], text=True)
        code = subprocess.check_output(
            [knobs.nvidia.nvdisasm.path, "--print-code", cubin.name], text=True, stderr=subprocess.DEVNULL
        )
    loads, stores = (
        Counter(int(bits or 32) // 8 for bits in re.findall(rf"\b{name}\.E(?:\.[US]?(\d+))?\S*\s", code))
        for name in ("LDG", "STG")
    )
    return Resources(*(int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK")), loads, stores)


def kernels_of(name, mapped):
    """The launches of a pack and an unpack, by their labels. No kernel is compiled for a number of samples."""
    found = {}
    with patch.object(devices, "kernels_for", lambda device: "triton"):
        for label, call in bandwidth.wire_calls(name, mapped, "cpu", 2, 256, 128)[0].items():
            for launch in launches_of(call):
                is_helper = launch.args[0].__name__ == "move_pieces"
                found[f"`move_pieces` of {label.split()[0]}" if is_helper else label] = launch
    return found


def main():
    print("| kernel | target | registers | spilled bytes | loads | stores |\n" + "| --- " * 6 + "|")
    for label, launch in {key: each for wire in bandwidth.WIRES for key, each in kernels_of(*wire).items()}.items():
        for capability in CAPABILITIES:
            registers, spilled, *accesses = resources_of(compiled(launch, capability))
            loads, stores = (", ".join(f"{each[size]} of {size} B" for size in sorted(each)[::-1]) for each in accesses)
            print(f"| {label} | sm_{capability} | {registers} | {spilled} | {loads} | {stores} |", flush=True)


if __name__ == "__main__":
    main()
