"""Times the reader alone, on one core, over a Criteo log:

    .venv/bin/python scripts/bench-reader.py LOG

The check is the pass before training, and the epoch reads every row, shuffled, in steps of 2,048.
"""

import os
import resource
import sys
import time
from pathlib import Path

from recplug.app.data.config import Data
from recplug.app.data.dataset import EpochSpec
from recplug.app.data.sources import load_dataset, open_source

if len(sys.argv) != 2:
    sys.exit(__doc__)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
source = open_source(Data(source="criteo", path=Path(sys.argv[1])))  # which also compiles the kernels
started = time.perf_counter()
dataset = load_dataset(source)
checked = time.perf_counter()
rows = sum(map(len, dataset.local_batches(EpochSpec(range(dataset.stats.count), 2048, shuffle=(0, 0)))))
rates = rows / (checked - started), rows / (time.perf_counter() - checked)
peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
print(f"{dataset.description}: check {rates[0]:,.0f} rows/s, epoch {rates[1]:,.0f} rows/s, peak {peak_mb:,.0f} MB")
