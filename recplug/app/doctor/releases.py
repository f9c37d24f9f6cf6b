"""The tested versions of torch, FBGEMM and TorchRec. scripts/setup reads this before anything is installed."""

from dataclasses import dataclass

FBGEMM_BUILDS = {"cpu": "fbgemm-gpu-cpu", "cuda": "fbgemm-gpu"}
# TorchRec also asks for FBGEMM's CUDA build, so it is installed without its dependencies, after these.
TORCHREC_NEEDS = ("tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions")


def series(version: str) -> str:
    """2.13 of 2.13.0+cpu. Patch releases of one series fit the same neighbours."""
    return ".".join(version.split(".")[:2])


@dataclass(frozen=True)
class Release:
    """Versions that were built for each other, by the name of each one's module."""

    torch: str
    fbgemm_gpu: str
    torchrec: str
    triton: str

    def has(self, module: str, version: str) -> bool:
        return series(version) == series(getattr(self, module))

    def before_torchrec(self, build: str) -> list[str]:
        return [f"torch=={self.torch}", f"{FBGEMM_BUILDS[build]}=={self.fbgemm_gpu}", *TORCHREC_NEEDS]


# By TorchRec's series. The first is the default, which pyproject.toml's extras repeat.
TESTED = {
    "1.8": Release(torch="2.13.0", fbgemm_gpu="1.8.0", torchrec="1.8.0", triton="3.7"),
    "1.9": Release(torch="2.14.1", fbgemm_gpu="1.9.0", torchrec="1.9.2", triton="3.8"),
}
DEFAULT = next(iter(TESTED.values()))
