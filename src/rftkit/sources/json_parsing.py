"""Parses JSON values out of a text that arrives in pieces."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.sources.files import check_size
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import MAX_DEPTH

# What may lie between two rows: white space, commas and comments. Joining files with `cat` also
# leaves their byte-order marks there.
_GAP = re.compile(r"(?:[\s\ufeff]+|,|(?://|#)[^\n]*)*")
# So near the end of a piece, a number, an escape or a word such as -Infinity may be cut in two.
_MARGIN = 16


class Parser:
    """The standard parser, watching for values that it would otherwise change in silence."""

    def __init__(self, report: SourceReport) -> None:
        self.report = report
        self.line = 1
        self.repeated: str | None = None
        self._decoder = json.JSONDecoder(
            object_pairs_hook=self._object,
            parse_int=self._integer,
            parse_float=self._float,
            parse_constant=self._float,
            strict=False,
        )

    def parse(self, text: str, start: int, line: int) -> tuple[Any, int]:
        self.line = line
        self.repeated = None
        return self._decoder.raw_decode(text, start)

    def skips_repeated_key(self, place: int) -> bool:
        """Whether the last value gave a key twice, in which case it is reported as skipped."""
        if self.repeated is not None:
            self.report.skip(place, f"it gives {self.repeated!r} twice")
        return self.repeated is not None

    def _object(self, pairs: list[tuple[str, Any]]) -> Json:
        value = dict(pairs)
        if len(value) < len(pairs):
            self.repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        return value

    def _integer(self, digits: str) -> int | str:
        if len(digits) <= 20 and -(2**63) <= (value := int(digits)) < 2**64:
            return value
        self.report.note(self.line, "whole numbers beyond 64 bits are read as text.", "line")
        return digits

    def _float(self, digits: str) -> float | None:
        if math.isfinite(value := float(digits)):
            return value
        self.report.note(self.line, "NaN and infinity are read as null.", "line")
        return None


class TooLarge(Exception):
    """The value goes on for longer than was allowed."""


class Cursor:
    """A place in a document, of which only the part around the next value is held."""

    def __init__(self, pieces: Iterator[str], parser: Parser) -> None:
        self.line = 1
        self._pieces = pieces
        self._parser = parser
        self._text = ""
        self._position = 0
        self._dropped_columns = 0
        self._has_all = False

    def next_character(self) -> str:
        """Move over a gap, and look at what follows it. That is empty at the end."""
        while self._may_be_cut(end := skip_gap(self._text, self._position)):
            self._read_on()
        self._move_to(end)
        return self._text[end : end + 1]

    def take(self, character: str) -> bool:
        """Move over a gap, and over this character if it is next."""
        is_next = self.next_character() == character
        if is_next:
            self._position += 1
        return is_next

    def value(self, most_characters: float = math.inf) -> Any:
        """Parse the next value, and move over it."""
        self.next_character()
        while True:
            try:
                value, end = self._parser.parse(self._text, self._position, self.line)
                if not self._may_be_cut(end):
                    self._move_to(end)
                    return value
            except RecursionError as error:
                raise self.error(self.line, invalid(error)) from None
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if not self._may_be_cut(len(self._text) if is_open else error.pos):
                    line = self.line + self._text.count("\n", self._position, error.pos)
                    if error.lineno == 1:
                        error.colno += self._dropped_columns
                    raise self.error(line, invalid(error)) from None
            if len(self._text) - self._position > most_characters:
                raise TooLarge
            self._read_on()

    def error(self, line: int, problem: str) -> Exception:
        return self._parser.report.error_on_line(line, f"this is {problem}. Correct it.")

    def _may_be_cut(self, position: int) -> bool:
        return not self._has_all and position + _MARGIN > len(self._text)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> None:
        """Drop what is behind, and double what is ahead, so that parsing again stays linear."""
        line_start = self._text.rfind("\n", 0, self._position) + 1
        if line_start:
            self._dropped_columns = 0
        self._dropped_columns += self._position - line_start
        parts = [self._text[self._position :]]
        check_size(len(parts[0]), f"{self._parser.report.name}, line {self.line},")
        added = 0
        for piece in self._pieces:
            parts.append(piece)
            added += len(piece)
            if added > len(parts[0]):
                break
        else:
            self._has_all = True
        self._text = "".join(parts)
        self._position = 0


def skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def invalid(error: json.JSONDecodeError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return f"nested more than {MAX_DEPTH} deep"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
