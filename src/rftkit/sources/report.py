"""Collects the warnings about one source, each with its file and line."""

from rftkit.console import one_line
from rftkit.errors import UsageError

_MAX_SKIPS_LISTED = 20


class SourceReport:
    """The warnings about one source, kept short however large the source is.

    A place is the number of a line or a row, as `unit` says. `notices` are about the whole file,
    and `problems` are those of the warnings that would stop learning.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.unit = "line"
        self.notices: list[str] = []
        self.problems: list[str] = []
        self._notes: dict[str, str] = {}
        self._skips: list[tuple[int, str]] = []
        self._skipped = 0

    def error(self, place: int, problem: str, kind: type[UsageError] = UsageError) -> UsageError:
        return kind(self._at(place, problem))

    def error_on_line(self, line: int, problem: str) -> UsageError:
        """For a fault in the text itself, even where its rows go by their numbers."""
        return UsageError(self._at(line, problem, "line"))

    def note(self, place: int, remark: str, unit: str | None = None) -> str:
        """Keep a remark with the first place that it applies to, and return that warning."""
        return self._notes.setdefault(remark, self._at(place, remark, unit))

    def skip(self, place: int, reason: str) -> None:
        self._skipped += 1
        if len(self._skips) < _MAX_SKIPS_LISTED:
            self._skips.append((place, reason))

    def warnings(self) -> list[str]:
        skips = [self._at(place, f"skipped, as {why}.") for place, why in sorted(self._skips)]
        if self._skipped > len(skips):
            skips.append(f"{self.name}: {self._skipped:,} rows were skipped in all.")
        return [*self._notes.values(), *skips, *map(one_line, self.notices)]

    def nothing_usable(self) -> UsageError:
        if not self._skips:
            return UsageError(f"{self.name} has no tasks. Add at least one row with a prompt.")
        place, reason = min(self._skips)
        why = f"At {self.unit} {place}, {one_line(reason)}."
        return UsageError(f"{self.name} has no usable task. {why}")

    def _at(self, place: int, text: str, unit: str | None = None) -> str:
        return one_line(f"{self.name}, {unit or self.unit} {place}: {text}")
