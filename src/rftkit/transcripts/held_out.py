"""Recognises a validation or test task's prompt in a transcript, which must not be trained on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from rftkit.chat.messages import content_text
from rftkit.records import Task, Transcript
from rftkit.sources.rows import is_messages
from rftkit.tasks import TaskSet
from rftkit.tasks.agents.replay import is_replay
from rftkit.tasks.phrases import (
    LINE_BREAK,
    Phrases,
    Pieces,
    is_unspaced,
    is_word,
    on_one_line,
    pieces_of,
)
from rftkit.tasks.splits import are_varied

# A shorter prompt could be part of any sentence, so it counts only where it stands by itself.
_LEAST_PIECES = 4
# Many languages say in three words what English says in four.
_LEAST_LETTERS_OF_THREE = 10
_INSIDE_A_SENTENCE = (",", "-", "\N{IDEOGRAPHIC COMMA}", "\N{ARABIC COMMA}")


class HeldOutPrompts:
    """The prompts of a run's validation and test tasks.

    `openings` stand in for the training prompts of a replay whose tasks are not yet made.
    """

    def __init__(self, tasks: TaskSet, openings: Iterable[str] = ()) -> None:
        def prompt_of(task: Task) -> Pieces:
            prompt = task.row.get(tasks.prompt_column, task.row.get("prompt"))
            return on_one_line(pieces_of(_text(prompt)))

        train = [(task, prompt_of(task)) for task in tasks.train]
        held = [(task, prompt_of(task)) for task in tasks.validation + tasks.test]
        trained = [prompt for _, prompt in train]
        trained += [on_one_line(pieces_of(text)) for text in openings]
        # Where a few prompts serve every task, it is the other columns that are held out.
        is_varied = are_varied(trained + [prompt for _, prompt in held])
        shared = {()} if is_varied else {(), *trained}

        self.splits = "validation or test" if tasks.test else "validation"
        self._by_prompt: dict[Pieces, set[str]] = defaultdict(set)
        self._by_transcript: dict[str, set[str]] = defaultdict(set)
        for task, prompt in held:
            if prompt not in shared:
                self._by_prompt[prompt].add(task.id)
            if is_replay(task):
                self._by_transcript[task.row["transcript"]].add(task.id)
        # A replayed prompt is a whole message, with the agent's wording already around it.
        self._held = Phrases({prompt for task, prompt in held if not is_replay(task)} - shared)
        self._train = Phrases(prompt for task, prompt in train if not is_replay(task))
        self._tasks_in_text = lru_cache(maxsize=256)(self._search)

    def tasks_in(self, transcript: Transcript) -> set[str]:
        """The ids of the tasks whose prompts its user or system messages are, or quote."""
        return self._tasks_in(transcript, standing=set())

    def without(self, transcripts: Sequence[Transcript]) -> list[Transcript]:
        """Those that hold none of the prompts.

        A system message that comes before different questions is not where the task is put, so
        an example in it does not rule them all out.
        """
        questions = defaultdict(set)
        for transcript in transcripts:
            for text in _texts(transcript, "system"):
                questions[text].update(_texts(transcript, "user")[:1])
        standing = {text for text, asked in questions.items() if len(asked) > 1}
        return [each for each in transcripts if not self._tasks_in(each, standing)]

    def _tasks_in(self, transcript: Transcript, standing: set[str]) -> set[str]:
        found = set(self._by_transcript.get(transcript.id, ()))
        if not self._by_prompt:
            return found
        for text in _texts(transcript, "user") + _texts(transcript, "system"):
            if text not in standing:
                found |= self._tasks_in_text(text)
        return found

    def _search(self, text: str) -> set[str]:
        message = pieces_of(text)
        found = set(self._by_prompt.get(on_one_line(message), ()))
        quoted = [each for each in self._held.found_in(message) if _is_quoted(message, *each)]
        others = [place for _, place in self._train.found_in(message)] if quoted else []
        for prompt, place in quoted:
            if not any(_is_inside(place, other) for other in others):
                found |= self._by_prompt[prompt]
        return found


def _is_quoted(message: Pieces, prompt: Pieces, place: range) -> bool:
    """Whether the prompt at this place is the task, and not just some words of another."""
    starts_a_phrase = _is_break(message, place.start)
    # A word with a colon after it is the agent's next heading, such as "Answer:".
    ends_a_phrase = _is_break(message, place.stop) or message[place.stop + 1 :][:1] == (":",)
    if _is_short(prompt):
        before = message[: place.start][-2:]
        is_listed = before in (("-",), (LINE_BREAK, "-"))
        neighbours = message[place.stop :][:1] + (() if is_listed else before[-1:])
        is_alone = not any(piece in _INSIDE_A_SENTENCE for piece in neighbours)
        return is_alone and starts_a_phrase and ends_a_phrase
    if ends_a_phrase or not starts_a_phrase or is_unspaced(prompt[-1]):
        return True
    # One more word makes another question, as "reader" does of "Where is my card".
    return not _is_break(message, place.stop + 1)


def _is_short(prompt: Pieces) -> bool:
    if len(prompt) == _LEAST_PIECES - 1:
        return sum(map(len, prompt)) < _LEAST_LETTERS_OF_THREE
    return len(prompt) < _LEAST_PIECES


def _is_break(pieces: Pieces, at: int) -> bool:
    return at in (0, len(pieces)) or not (is_word(pieces[at - 1]) and is_word(pieces[at]))


def _is_inside(place: range, longer: range) -> bool:
    return place != longer and longer.start <= place.start and place.stop <= longer.stop


def _texts(transcript: Transcript, role: str) -> list[str]:
    return [content_text(message) for message in transcript.messages if message["role"] == role]


def _text(prompt: object) -> str:
    if isinstance(prompt, list) and is_messages(prompt):
        return next((content_text(m) for m in reversed(prompt) if m["role"] == "user"), "")
    return str(prompt)
