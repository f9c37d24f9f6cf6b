"""`recplug warm`."""

import os

from recplug.cli.console import console


def warm() -> None:
    """Compile all CPU kernels into the cache, as when building an image, so that no later start has to."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these are the CPU's kernels

    from recplug.runner.run import run_on_ranks
    from recplug.warm import warm_cache

    run_on_ranks(warm_cache, nproc=1)
    console.print("The kernel cache is warm.")
