"""Turns a file's bytes into text. Only a table may be in an encoding that nobody has named."""

import codecs
import re

from rftkit.errors import UsageError


def decode_text(data: bytes, name: str, encoding: str = "UTF-8") -> str:
    """The text with Unix line ends. `name` is the file's name in messages."""
    try:
        text = data.decode(encoding)
    except LookupError:
        raise UsageError(f"{encoding!r} is not an encoding, such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UsageError(f"{name}, line {line}, is not {encoding}. Save it as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def decode_table(data: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    """The text, and a notice if it was not UTF-8. Without an `encoding`, chardet chooses one."""
    import chardet

    encoding = (
        encoding
        or chardet.detect(
            data,
            max_bytes=len(data) + 1,
            # Each rarer candidate is one more way to misread a short Western file.
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            exclude_encodings=("cp1257", "cp1258"),
            prefer_superset=True,
        )["encoding"]
    )
    encoding = encoding or "UTF-8"  # chardet names none for ASCII with many control characters.
    text = decode_text(data, name, encoding)
    is_ascii = text.isascii() and data.isascii() and b"\0" not in data
    if is_ascii or codecs.lookup(encoding).name.startswith("utf-8"):
        return text, None
    # A sample lets the user see a wrong choice at a glance.
    first = re.search(r"[^\x00-\x7f]", text)
    sample = f", as in {text[max(0, first.start() - 15) : first.end() + 25]!r}" if first else ""
    return text, f"{name} is not UTF-8, and is read as {encoding}{sample}."
