"""Bytes to text, however an editor or a spreadsheet saved them."""

import codecs
import re

from rftkit.errors import UsageError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western words never have this many accented letters in a row. Cyrillic and CJK code pages do.
_OTHER_CODE_PAGE = re.compile(r"[^\x00-\x7f\xa0\u2013-\u2026]{5}")
_FENCED = re.compile(r"\s*```\w*[ \t]*(?=\n)")


def decode_text(data: bytes, name: str = "The file") -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, without any byte-order mark.

    Anything else is a `UsageError` that starts with `name`. Line ends are left alone.
    """
    return decode(data, name)[0]


def decode(data: bytes, name: str) -> tuple[str, int | None]:
    """The text, and the first line that had to be taken for Windows-1252."""
    if encoding := _wide_encoding(data):
        try:
            return data.decode(encoding), None
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{name} starts as {encoding.upper()} but breaks off at byte {error.start}. "
                "Save it again as UTF-8."
            ) from None
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode(), None
    except UnicodeDecodeError:
        return _decode_by_line(data, name)


def plain_lines(text: str) -> str:
    """Text with Unix line ends and no Markdown fence around it. Lines keep their numbers."""
    # Joining files with `cat` leaves their byte-order marks at the start of lines.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if (fence := _FENCED.match(text)) and (body := text.rstrip()).endswith("\n```"):
        return "\n" * fence[0].count("\n") + body[fence.end() : -3]
    return text


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a zero byte beside each ASCII character.
    head = data[:64]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode_by_line(data: bytes, name: str) -> tuple[str, int | None]:
    """Line by line, so that one pasted line does not garble a file that is otherwise UTF-8."""
    lines, first = [], None
    for number, line in enumerate(data.splitlines(keepends=True), 1):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            text = line.decode("cp1252", "replace")
            if "\ufffd" in text or _OTHER_CODE_PAGE.search(text):
                raise UsageError(
                    f"{name}, line {number}, is not UTF-8, UTF-16 or Windows-1252 text. "
                    "Save it as UTF-8."
                ) from None
            lines.append(text)
            first = first or number
    return "".join(lines), first
