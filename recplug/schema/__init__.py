"""From a config as people write it to a typed model, with errors that name the line, the key and the fix."""

from recplug.schema.files import read_yaml
from recplug.schema.section import Section

__all__ = ["Section", "read_yaml"]
