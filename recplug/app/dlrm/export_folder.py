"""The folder of an export, which appears whole, and replaces nothing but another export. It imports no torch."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recplug.app.data.features import FEATURES_FILE, read_export_json
from recplug.app.runner.errors import cleaning_up
from recplug.checkpoint.store import sync
from recplug.errors import ConfigError, InputError, quote


def check_export_folder(out: Path) -> None:
    try:
        names = {path.name for path in out.iterdir()} if out.exists() else set()
        own = {FEATURES_FILE, *read_export_json(out / FEATURES_FILE).get("files", ())} if names else set()
    except OSError as error:
        raise ConfigError(f"--out {out}: {error.strerror}; name a new or empty folder") from None
    except InputError as error:
        raise ConfigError(f"--out: {error}; name a new or empty folder") from None
    if others := names - own:
        raise ConfigError(f"--out {out} has {quote(min(others))} beside an export; move that, or name another folder")
    if out.resolve() == Path.cwd():
        raise ConfigError(f"--out {out} is the current folder, which an export would replace; name one inside it")


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `out` if the block succeeds."""
    target = out.resolve()  # a link to the folder stays one
    target.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    draft, earlier = work / "new", work / "earlier"

    def clean() -> None:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        shutil.rmtree(work, ignore_errors=True)

    with cleaning_up(clean):
        draft.mkdir()
        yield draft
        for path in (*draft.iterdir(), draft):
            path.chmod(draft.stat().st_mode & (0o7777 if path == draft else 0o666))  # safetensors ignores the umask
            sync(path)
        check_export_folder(out)  # again, since the writing may have taken long
        if target.exists():
            target.rename(earlier)
        draft.rename(target)
        sync(target.parent)
