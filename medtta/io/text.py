"""Keeping text from headers and file names harmless wherever it is shown."""

import hashlib
import re
from datetime import datetime

_LONGEST_NAME = 200


def printable(value: str) -> str:
    """Control characters, which a terminal would obey, are spelt out."""
    return value if value.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)


def now() -> str:
    """Local time with its offset, as ISO 8601 has it."""
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def digest(value: str) -> str:
    return hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]


def output_stem(file: str) -> str:
    """The input's relative path, suffix and all, so that no two files share an output."""
    parts = []
    for part in file.split("/"):
        fits = part.isprintable() and len(part.encode()) <= _LONGEST_NAME
        parts.append(part if fits else slug(part))
    return "/".join(parts)


def slug(name: str) -> str:
    """A safe file name that belongs to `name` alone."""
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:60].strip('-') or 'x'}-{digest(name)}"
