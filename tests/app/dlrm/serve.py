"""A server that has torch alone: `python serve.py REQUESTS` runs the Scorer of docs/jobs.md, and prints JSON."""

import json
import re
import sys
from pathlib import Path


def manuals_scorer():
    page, names = (Path(__file__).parents[3] / "docs" / "jobs.md").read_text(), {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1], names)
    return names["Scorer"]


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["recplug", "torchrec", "fbgemm_gpu"]))  # importing one now fails
    answers = {}
    for export, samples in json.loads(Path(sys.argv[1]).read_text()).items():
        scorer = manuals_scorer()(export)
        answers[export] = scorer(samples).tolist(), [scorer([each])[0].tolist() for each in samples[:20]]
    print(json.dumps(answers))
