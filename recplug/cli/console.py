"""The console that commands print to."""

from rich.console import Console

# Paths and names are the user's text: brackets in them are not markup, and a wrapped path cannot be copied.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
