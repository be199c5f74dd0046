"""Token ids as text, by the model's tokenizer if it is on this machine. Nothing is downloaded."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_FILE = "tokenizer.json"
_LONGEST_CHARACTER = 4  # in bytes, so in tokens too


def find_tokenizer(run_dir: Path, model: str) -> "Tokenizer | None":
    for path in _places(run_dir, model):
        # `tokenizers` raises plain Exception for a file that it cannot read.
        with suppress(Exception):
            return _load(path, path.stat().st_mtime)
    return None


def _places(run_dir: Path, model: str) -> Iterator[Path]:
    yield run_dir / _FILE  # where a user can put it, when the model is on another machine
    # The config may name the model's folder relative to itself. The adapter has the whole path.
    with suppress(OSError, ValueError, KeyError):
        adapter = json.loads((run_dir / "latest" / "adapter_config.json").read_text())
        model = adapter["base_model_name_or_path"] or model
    yield Path(model) / _FILE
    with suppress(ImportError, OSError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(model, _FILE), str):
            yield Path(cached)


@lru_cache(maxsize=2)
def _load(path: Path, _version: float) -> "Tokenizer":
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path))


def text_of(tokenizer: "Tokenizer", ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(ids), skip_special_tokens=False))


def pieces(tokenizer: "Tokenizer", ids: Sequence[int]) -> list[str]:
    """The text of each token. A character that takes several goes to the last, and they get ""."""
    texts: list[str] = []
    start = done = 0
    for end in range(1, len(ids) + 1):
        # Some tokenizers drop a space at the start of a text, so the piece before goes with it.
        text = text_of(tokenizer, ids[start:end])
        if text.endswith("\ufffd") and end - done < _LONGEST_CHARACTER and end < len(ids):
            texts.append("")
        else:
            texts.append(text[len(text_of(tokenizer, ids[start:done])) :])
            start, done = done, end
    return texts
