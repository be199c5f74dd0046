"""The work that both trainers do: the same model, prompts, samples and rewards."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
LEARNING_RATE = 1e-4
LORA_RANK, LORA_ALPHA = 8, 16

_PROBLEMS = Path(__file__).parent.parent / "examples/calculator/train.jsonl"
_INSTRUCTION = (
    "You solve word problems. Answer each one with a single call to the calculator, "
    "and write nothing before or after it."
)
_CALL = '<tool_call>\n{"name": "calculate", "arguments": {"expression": "6 * 14"}}\n</tool_call>'
_WORDS = [
    "harbour",
    "lantern",
    "winter",
    "orchard",
    "letter",
    "engine",
    "market",
    "river",
    "tailor",
    "storm",
    "garden",
    "bridge",
    "violin",
    "island",
    "doctor",
    "mirror",
    "festival",
    "desert",
    "clock",
    "library",
    "forest",
    "sailor",
    "kitchen",
    "mountain",
]


@dataclass(frozen=True)
class Work:
    """`words` is 0 for word problems after a common worked example, else a story brief's length."""

    groups: int
    max_tokens: int
    words: int = 0

    def prompts(self, steps: int) -> list[list[dict[str, str]]]:
        count = self.groups * steps
        if self.words:
            return [_story(random.Random(index), self.words) for index in range(count)]
        lines = _PROBLEMS.read_text().splitlines()[:count]
        return [_problem(json.loads(line)["prompt"]) for line in lines]


WORK = {
    "tool-calls": Work(groups=4, max_tokens=40),
    "free-text": Work(groups=4, max_tokens=128, words=90),
    "batch-x10": Work(groups=40, max_tokens=40),
    "context": Work(groups=4, max_tokens=40, words=380),
    "context-x10": Work(groups=4, max_tokens=40, words=4000),
}


def reward(text: str) -> float:
    """Arbitrary, so that no group is flat and no trainer can skip one."""
    return zlib.crc32(text.strip().encode()) / 2**32


def _problem(question: str) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": _INSTRUCTION},
        {"role": "user", "content": "A tray holds 6 buns. How many buns are on 14 trays?"},
        {"role": "assistant", "content": _CALL},
        {"role": "user", "content": question},
    ]


def _story(rng: random.Random, words: int) -> list[dict[str, str]]:
    # The system message is all different too, or the template would add a common one.
    return [
        {"role": "system", "content": " ".join(rng.choices(_WORDS, k=words))},
        {"role": "user", "content": f"Write a long story about a {rng.choice(_WORDS)}."},
    ]
