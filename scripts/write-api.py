"""Writes docs/api.md from the docstrings of the public names.

.venv/bin/python scripts/write-api.py
"""

import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Any

import recplug

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

These are the names in `recplug.__all__`, and two classes whose modules you import yourself. `scripts/write-api.py`
makes this page from their docstrings.
"""
FRAMEWORKS = "accelerate.RecplugAccelerator", "lightning.RecplugStrategy"


def signature(name: str, member: Any) -> str:
    """Without the annotations. Errors and configs have none worth showing."""
    if inspect.isclass(member) and "__init__" not in vars(member):
        return ""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(member).parameters.values()]
    call = re.sub(r"<([\w.]+): [^>]*>", r"\1", f"recplug.{name}{inspect.Signature(parameters)}")
    return "```text\n" + textwrap.fill(call, 110, subsequent_indent="    ") + "\n```\n\n"


def section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```python\n{body}\n```"
    if title == "Returns":
        return f"**Returns.** {body}"
    entries = (re.sub(r"\s+", " ", entry).split(": ", 1) for entry in re.split(r"\n(?! )", body))
    head = "| argument | meaning |" if title == "Args" else "| raises | when |"
    return "\n".join([head, "|---|---|", *(f"| `{name}` | {text} |" for name, text in entries)])


def entry(name: str, member: Any) -> str:
    summary, *sections = re.split(r"^(Args|Returns|Raises|Example):\n", inspect.getdoc(member) or "", flags=re.M)
    parts = [summary.strip(), *map(section, sections[::2], sections[1::2])]
    return f"## {name}\n\n{signature(name, member)}" + "\n\n".join(parts) + "\n"


def page() -> str:
    members = {name: getattr(recplug, name) for name in sorted(recplug.__all__, key=str.lower)}
    members |= {name: pkgutil.resolve_name(f"recplug.{name}") for name in FRAMEWORKS}
    return "\n".join([INTRODUCTION, *(entry(name, each) for name, each in members.items() if callable(each))])


if __name__ == "__main__":
    PAGE.write_text(page())
