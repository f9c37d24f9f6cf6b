"""MX encode plus decode, beside FBGEMM's MX4 and a plain copy."""

import torch
from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32

from recplug.bench.timing import Result, take_turns
from recplug.bench.workload import Workload
from recplug.formats.rows import decode, encode


def bench_codec(workload: Workload, rounds: int, device: torch.device) -> list[Result]:
    # What one of two ranks looks up in a step, in whole groups, which FBGEMM needs.
    width = -(-workload.width // 64) * 32
    values = torch.randn(2 * workload.batch_size, width, device=device)
    steps = {
        "x.clone()": lambda _: values.clone(),
        "FBGEMM mx4": lambda _: mx4_to_fp32(fp32_to_mx4(values)),
        "recplug mx4": lambda _: decode(encode(values, "mx4"), "mx4", width),
        "recplug mx8": lambda _: decode(encode(values, "mx8"), "mx8", width),
    }
    timings = take_turns(steps, rounds, device)
    return [Result("codec", name, timing, not name.startswith("recplug")) for name, timing in timings.items()]
