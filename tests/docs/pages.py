"""The README and the pages under docs/, as a Markdown parser reads them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
_LANGUAGE_OF = {"py": "python", "yml": "yaml", "bash": "sh", "shell": "sh"}


class Page:
    def __init__(self, path):
        self.path, self.name, self.text = path, str(path.relative_to(ROOT)), path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        inline = [child for token in self._tokens for child in token.children or ()]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [token.attrs[key] for token in inline for key in ("href", "src") if key in token.attrs]

    def blocks(self, language):
        fences = ((token, token.info.strip().lower()) for token in self._tokens if token.type == "fence")
        return [
            Block(self, token.map[0] + 1, token.content)
            for token, info in fences
            if _LANGUAGE_OF.get(info, info) == language
        ]

    def files(self):
        """A YAML block that opens with a comment such as `# job.yaml` is that file, for the page's other blocks."""
        named = ((re.match(r"# ([\w-]+\.ya?ml)\b", block.text), block) for block in self.blocks("yaml"))
        return {match[1]: block.text for match, block in named if match}

    def anchors(self):
        """As GitHub makes them."""
        anchors, seen = set(), Counter()
        for opening, heading in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                text = "".join(child.content for child in heading.children)
                slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors


class Block(NamedTuple):
    page: Page
    line: int  # that of its opening fence
    text: str

    @property
    def name(self):
        return f"{self.page.name}:{self.line}"


_AT_THE_ROOT = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES = {path: Page(path) for path in [*_AT_THE_ROOT, *sorted((ROOT / "docs").rglob("*.md"))]}
