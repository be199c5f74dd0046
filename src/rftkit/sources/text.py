"""Turns a file's bytes into text. Only a table may be in an encoding that nobody has named."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO

from rftkit.errors import UsageError

PIECE_BYTES = 2**20

_OPENING_FENCE = re.compile(r"\s*```\w*[ \t]*(?=\n)")


def decode_text(data: bytes, name: str, encoding: str = "UTF-8") -> str:
    """The text with Unix line ends. `name` is the file's name in messages."""
    try:
        text = data.decode(encoding)
    except LookupError:
        raise UsageError(f"{encoding!r} is not an encoding, such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise _undecodable(name, line, encoding) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def utf8_pieces(file: IO[bytes], name: str) -> Iterator[str]:
    """What `decode_text` would give, a piece at a time. A piece may end inside a line."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), True)
    line = 1
    try:
        while data := file.read(PIECE_BYTES):
            yield decoder.decode(data)
            line += data.count(b"\n")
        if rest := decoder.decode(b"", final=True):
            yield rest
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise _undecodable(name, line, "UTF-8") from None


def _undecodable(name: str, line: int, encoding: str) -> UsageError:
    return UsageError(f"{name}, line {line}, is not {encoding}. Save it as UTF-8.")


def without_fence(pieces: Iterable[str]) -> Iterator[str]:
    """The text without the Markdown fence that a chat puts around it. Lines keep their numbers."""
    pieces = iter(pieces)
    text = next(pieces, "")
    if fence := _OPENING_FENCE.match(text):
        text += "".join(pieces)
        if text.rstrip().endswith("\n```"):
            text = "\n" * fence[0].count("\n") + text.rstrip()[fence.end() : -3]
    yield text
    yield from pieces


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
