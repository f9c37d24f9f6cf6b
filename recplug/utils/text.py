"""From bytes to text, by one rule for configs and logs: Unicode if the bytes are that, and else Latin-1.

Ids are hashed from the text, so the result has to be exact. Detectors such as charset-normalizer guess from letter
frequencies, and misread short words even when they may only choose between these encodings.
"""

from json import detect_encoding  # UTF-8, UTF-16 or UTF-32, by a byte-order mark or the zeros in the first bytes

__all__ = ["count_undecodable", "decode", "detect_encoding"]

# Windows' Latin-1 has quotes, dashes and the euro sign in place of control codes. Its five gaps keep their codes.
_CP1252 = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(0x80, 0xA0)}


def decode(raw: bytes, encoding: str = "utf-8") -> str:
    """Falls back to Latin-1 for all of `raw`. The caller announces that, if `count_undecodable` is not 0."""
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        return raw.decode("latin-1").translate(_CP1252)


def count_undecodable(raw: bytes, encoding: str = "utf-8") -> int:
    """How many of the bytes are not valid in a Unicode encoding."""
    return len(raw) - len(raw.decode(encoding, "ignore").encode(encoding))
