"""Recognises a validation task's prompt in a transcript, which must then not be trained on."""

import re
from collections import defaultdict

from rftkit.chat.messages import content_text
from rftkit.records import Transcript
from rftkit.tasks import TaskSet
from rftkit.tasks.replay import is_replay
from rftkit.tasks.rows import is_messages
from rftkit.tasks.splits import are_varied

_PIECE = re.compile(r"\w+|[^\w\s]|\n")
# A shorter prompt counts only as a whole message, since it could be part of any.
_LEAST_PIECES = 4

_Pieces = tuple[str, ...]


class HeldOutPrompts:
    """The prompts of a run's validation and test tasks, whatever their case and spacing."""

    def __init__(self, tasks: TaskSet) -> None:
        train, held = (
            [
                _pieces(_text(task.row.get(tasks.prompt_column, task.row.get("prompt"))))
                for task in split
            ]
            for split in (tasks.train, tasks.validation + tasks.test)
        )
        self._train = set(train)
        self._replayed = {task.row["transcript"] for task in tasks.validation if is_replay(task)}
        # Where a few prompts serve every task, it is the other columns that are held out.
        self._held = set(held) - {()} - (set() if are_varied(train + held) else self._train)
        self._by_start: dict[_Pieces, list[_Pieces]] = defaultdict(list)
        for prompt in self._held:
            if len(prompt) >= _LEAST_PIECES:
                self._by_start[prompt[:_LEAST_PIECES]].append(prompt)

    def are_in(self, transcript: Transcript) -> bool:
        """Whether a user's message is one of them, or quotes one among its own instructions."""
        asked = (_pieces(content_text(m)) for m in transcript.messages if m["role"] == "user")
        return transcript.id in self._replayed or any(
            message in self._held or (message not in self._train and self._quotes(message))
            for message in asked
        )

    def _quotes(self, message: _Pieces) -> bool:
        return any(
            message[start : start + len(prompt)] == prompt
            and _is_break(message, start)
            and _is_break(message, start + len(prompt))
            for start in range(len(message))
            for prompt in self._by_start.get(message[start : start + _LEAST_PIECES], ())
        )


def _is_break(pieces: _Pieces, at: int) -> bool:
    """Whether this is not the middle of a phrase, where a longer prompt would be another task."""
    return at in (0, len(pieces)) or not (pieces[at - 1].isalnum() and pieces[at].isalnum())


def _text(prompt: object) -> str:
    if isinstance(prompt, list) and is_messages(prompt):
        return next((content_text(m) for m in reversed(prompt) if m["role"] == "user"), "")
    return str(prompt)


def _pieces(text: str) -> _Pieces:
    return tuple(_PIECE.findall(text.strip().casefold()))
