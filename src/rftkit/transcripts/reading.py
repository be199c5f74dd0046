"""Turns a stream of rows, in any of the forms, into transcripts."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rftkit.console import Tally
from rftkit.errors import UsageError
from rftkit.records import Json, Transcript
from rftkit.sources import Parsed, Source, SourceReport
from rftkit.transcripts.conversations import from_conversation
from rftkit.transcripts.findings import Findings
from rftkit.transcripts.formats import reward_in
from rftkit.transcripts.forms import batches, completion, form_of, items, pairs
from rftkit.transcripts.logs.exchanges import Garbled, exchange_of
from rftkit.transcripts.logs.scores import NO_SCORE, chosen_score
from rftkit.transcripts.logs.spool import Spool
from rftkit.transcripts.logs.traces import from_trace
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.rollouts import from_export
from rftkit.transcripts.spellings import marks, requests
from rftkit.transcripts.spellings.messages import are_messages
from rftkit.transcripts.spellings.ratings import number_in
from rftkit.transcripts.spellings.values import with_names_folded

_NAMES = frozenset(
    {
        *("model", "conversations", "conversation", *requests.FIELDS, *marks.ROW_FIELDS),
        *(*completion.PROMPTS, *completion.ANSWERS, *pairs.REQUESTS),
    }
)
_MISSHAPEN = (LookupError, TypeError, AttributeError, RecursionError, StopIteration)
_MOST_NAMED = 8


class TranscriptReader:
    """Reads a source's files. Logged calls are held back until `traces` is asked, after the last.

    What is not read is counted in `findings`, and replies that are not learned in `faults`.
    """

    def __init__(self, source: Source, faults: Faults, findings: Findings) -> None:
        self._source = source
        self._faults = faults
        self._findings = findings
        self._spool = Spool()
        self._given_tools: list[Json] = []

    def close(self) -> None:
        self._spool.close()

    def file(self, name: str, warn: Callable[[str], None]) -> Iterator[Transcript]:
        report = SourceReport(name)
        try:
            yield from self.rows(self._source.rows(report), report)
        finally:
            for warning in report.warnings():
                warn(warning)

    def rows(self, rows: Parsed, report: SourceReport) -> Iterator[Transcript]:
        with _spooling():
            for number, row in rows:
                yield from self._row(row, report.name, f"{report.name}, {report.unit} {number}")

    def traces(self, reward_from: str | None) -> Iterator[Transcript]:
        """The logged calls' transcripts. `reward_from` names the score that is their reward."""
        self._findings.scores = scores = self._spool.scores
        self._findings.score = chosen_score(scores, reward_from)
        chosen = self._findings.score or NO_SCORE
        is_reversed = chosen not in scores and chosen.startswith("-")
        tally = Tally(f"traces of {self._source.address}")
        with _spooling():
            for place, halves in self._spool.halves():
                with self._skipping(place, "a batch"):
                    self._call(batches.call_of(halves), "", place)
            for trace in self._spool.traces(chosen[1:] if is_reversed else chosen):
                tally.add()
                rewards = [1 - value if is_reversed else value for value in trace.scores]
                rewards += [call.reward for call in trace.calls if call.reward is not None]
                with self._skipping(trace.calls[0].place, "a trace"):
                    trace = replace(trace, tools=trace.tools or self._given_tools)
                    reward = min(rewards, default=None)
                    yield from from_trace(trace, reward, self._spool.call_that_gave, self._faults)

    def _row(self, row: Any, file: str, place: str) -> Iterator[Transcript]:
        found: list[items.Item] = []
        with self._skipping(place, "a row of its form"):
            found = self._items(row)
        for item in found:
            if isinstance(item, items.Inner):
                yield from self._row(item.row, file, place)
                continue
            with self._skipping(place, "a conversation"):
                for transcript in self._take(item, file, place):
                    yield replace(transcript, source=place)

    def _items(self, row: Any) -> list[items.Item]:
        if isinstance(row, list):
            if are_messages(row):
                row = {"messages": row}
            elif row and all(isinstance(each, dict) and "from" in each for each in row):
                row = {"conversations": row}
        if not isinstance(row, dict):
            raise ValueError("it is not an object with `messages`")
        if "rftkit_capture" in row:
            raise ValueError("it is a captured call, whose file must keep its own name")
        row = with_names_folded(row, _NAMES)
        form = form_of(row)
        if form is None:
            names = ", ".join(f"`{name[:30]}`" for name in list(row)[:_MOST_NAMED]) or "no field"
            raise ValueError(f"it has no `messages`, and no other form has just {names}")
        found = list(form.read(row))
        if not any(isinstance(item, items.Inner) for item in found):
            self._findings.forms[form.NAME] += 1
        return found

    def _take(self, item: items.Item, file: str, place: str) -> list[Transcript]:
        match item:
            case items.Conversation(row):
                transcript, unread = from_conversation(row, self._faults)
                self._findings.not_read(unread)
                return [transcript]
            case items.ExportedRollout(row):
                return self._rollout(row)
            case items.LoggedCall():
                self._call(item, file, place)
            case items.LoggedScore():
                self._score(item)
            case items.Alias():
                self._spool.add_alias(item)
            case items.Half():
                self._spool.add_half(item, place)
            case items.FailedTrace(trace):
                self._spool.spoil(trace, "the agent's run ended in an error")
            case items.Tools(None, tools):
                self._given_tools += tools
            case items.Tools(str(trace), tools):
                self._spool.add_tools(trace, tools)
            case items.Passed(what):
                self._findings.passed[what] += 1
            case items.Unread(names):
                self._findings.not_read(names)
        return []

    def _rollout(self, row: Json) -> list[Transcript]:
        found = from_export(row, self._faults)
        if not found:
            self._findings.passed["rollouts that failed or have no reply to learn"] += 1
        return found

    def _call(self, call: items.LoggedCall, file: str, place: str) -> None:
        call = replace(
            call, request=self._body(call.request, file), response=self._body(call.response, file)
        )
        try:
            exchange = exchange_of(call)
        except Garbled as error:
            self._spool.spoil(call.trace, f"in another call of its trace {error}")
            raise
        self._spool.add_call(call, exchange, reward_in(call.reward), place)

    def _score(self, score: items.LoggedScore) -> None:
        value = number_in(score.value)
        if value is None:
            self._findings.not_read([f"{score.name} (a score that is no number)"])
        elif score.target:
            self._spool.add_score(score, value)
        else:
            self._findings.not_read([f"{score.name} (a score that does not say what it rates)"])

    def _body(self, body: Any, file: str) -> Any:
        if not isinstance(body, items.Beside):
            return body
        folder, slash, _ = file.rpartition("/")
        try:
            values = [
                row for _, row in self._source.rows(SourceReport(f"{folder}{slash}{body.path}"))
            ]
        except UsageError:
            raise ValueError(
                "its body is in a file of its own, which cannot be read from the folder `data` "
                "beside the log"
            ) from None
        return values[0] if len(values) == 1 else values

    @contextmanager
    def _skipping(self, place: str, expected: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._findings.skip(place, str(error))
        except _MISSHAPEN:
            self._findings.skip(place, f"one of its fields is missing, or is not as in {expected}")


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"Cannot hold the logged calls in a temporary file ({error}). Set SQLITE_TMPDIR to a "
            "folder with more room, or read fewer files."
        ) from None
