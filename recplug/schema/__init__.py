"""From a config as people write it to a typed model, with errors that name the line, the key and the fix."""

from recplug.schema.section import Section
from recplug.schema.syntax import read_yaml

__all__ = ["Section", "read_yaml"]
