"""What a person watching the run sees, on standard error."""

import logging
import re
import sys
import threading
import time
from collections import Counter

# Agents' errors may quote the model or a task, which must not be able to drive the terminal.
# The last two ranges break lines and reorder text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# JSON has escaped the other control characters.
_CONTROL_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]")

QUIET_SECONDS = 30.0
TALLY_SECONDS = 5.0


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def one_line(value: object) -> str:
    """A user's value as part of a line of ours, where it cannot begin a line of its own."""
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def commonest(counts: Counter[str], most: int = 10) -> str:
    """As in "a (12), b (3), 2 more"."""
    parts = [f"{name} ({count:,})" for name, count in counts.most_common(most)]
    if len(counts) > most:
        parts.append(f"{len(counts) - most:,} more")
    return ", ".join(parts)


def printable_json(line: bytes) -> bytes:
    """The same JSON, with every control character as an escape."""
    return _CONTROL_IN_JSON.sub(lambda found: rb"\u%04x" % found[0][-1], line)


class PrintableLog(logging.Formatter):
    """For a log on the terminal, whose messages and tracebacks may quote a reply."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def keep_logs_printable() -> None:
    """Covers the messages that Python prints for a logger with no handler."""
    if logging.lastResort:
        logging.lastResort.setFormatter(PrintableLog())


class Tally:
    """Says every few seconds how far a long read has come. A short one prints nothing."""

    def __init__(self, things: str) -> None:
        self._things = things
        self._count = 0
        self._due_at = time.monotonic() + TALLY_SECONDS

    def add(self) -> None:
        self._count += 1
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + TALLY_SECONDS
            print(one_line(f"Read {self._count:,} {self._things} so far."), file=sys.stderr)


class Progress:
    """Progress bars, with messages and warnings printed above them.

    A log has no bars, so there a phase that has printed nothing for a while says that it goes on.
    """

    def __init__(self) -> None:
        # The bare SDK has no rich, and its command must still be able to print an error.
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
        from rich.progress import Progress as Bars

        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = Bars(
            TextColumn("{task.description:<11}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._steps = self._bars.add_task("steps", visible=False)
        self._rollouts = self._bars.add_task("", visible=False)
        self._ended = threading.Event()
        self._spoke_at = time.monotonic()

    def __enter__(self) -> "Progress":
        if not self._console.is_terminal:
            threading.Thread(
                target=self._break_silences, name="rftkit-progress", daemon=True
            ).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        if self._bars.live.is_started:
            self._bars.stop()

    def steps(self, done: int, total: int) -> None:
        self._bars.update(self._steps, completed=done, total=total, visible=True)

    def phase(self, name: str, rollouts: int | None = None) -> None:
        # Started late, so that it does not draw over the model's download bar.
        self._bars.start()
        self._bars.remove_task(self._rollouts)
        self._rollouts = self._bars.add_task(name, total=rollouts, visible=True)

    def rollout_done(self) -> None:
        self._bars.advance(self._rollouts)

    def say(self, text: str) -> None:
        self._spoke_at = time.monotonic()
        self._console.print(printable(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {printable(text)}", style="yellow", soft_wrap=True)

    def _break_silences(self) -> None:
        while not self._ended.wait(self._spoke_at + QUIET_SECONDS - time.monotonic()):
            if time.monotonic() < self._spoke_at + QUIET_SECONDS:
                continue
            self._spoke_at, phase = time.monotonic(), self._bars.tasks[-1]
            if phase.visible and phase.id != self._steps:
                done = (
                    f", with {phase.completed:,.0f} of {phase.total:,.0f} done"
                    if phase.total
                    else ""
                )
                self.say(f"{phase.description}: still going after {phase.elapsed or 0:.0f} s{done}")
