"""Copies the base model's own files into an export, so that whatever loads the base loads it.

transformers would write them anew in its own version's form, which older versions misread.
"""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from rftkit.backends.integrity import TEMPLATE_FILE
from rftkit.records import Json

TOKENIZER_FILES = (
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "*processor_config.json"),
    *("tokenization_*.py", "processing_*.py", "image_processing_*.py"),
)
MODEL_FILES = (
    *("config.json", "generation_config.json", "configuration_*.py", "modeling_*.py"),
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)
# Servers take these as defaults, and training sampled without them.
_NOT_TRAINED_WITH = ("repetition_penalty", "no_repeat_ngram_size", "top_k", "min_p")
# Not 0: vLLM ignores `do_sample`, and transformers will not save a temperature without it.
_ALMOST_GREEDY = {"do_sample": True, "temperature": 0.01}


def find_base_files(base: str, patterns: tuple[str, ...]) -> Path:
    """The folder that holds them, once they are downloaded if `base` is a name."""
    if Path(base).is_dir():
        return Path(base)
    return Path(snapshot_download(base, allow_patterns=list(patterns), ignore_patterns="*/*"))


def copy_files(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for path in source.iterdir():
        if path.is_file() and any(fnmatch(path.name, pattern) for pattern in patterns):
            shutil.copyfile(path, folder / path.name)


def set_template(folder: Path, template: str) -> None:
    """Put it in every place where some loader looks for one."""
    (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")
    for name in ("tokenizer_config.json", "chat_template.json"):
        if (folder / name).is_file():
            update_json(folder / name, {"chat_template": template})


def set_dtype(folder: Path, dtype: str) -> None:
    """Name the weights' dtype under the keys that the config has, in its parts too."""

    def changes(table: Json) -> Json:
        found = {key: table | changes(table) for key, table in table.items() if type(table) is dict}
        return found | {key: dtype for key in ("dtype", "torch_dtype") if table.get(key)}

    update_json(folder / "config.json", changes(_read(folder / "config.json")))


def set_generation(folder: Path, end_token: int | None) -> None:
    """Answer as validation did: greedily, with no penalty, and stopping at `end_token` too."""
    path = folder / "generation_config.json"
    given = _read(path if path.is_file() else folder / "config.json")
    ends = given.get("text_config", given).get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends] * (ends is not None)
    ends += [] if end_token in (None, *ends) else [end_token]
    update_json(path, {"eos_token_id": ends or None} | _ALMOST_GREEDY, _NOT_TRAINED_WITH)


def update_json(path: Path, changes: Json, removed: tuple[str, ...] = ()) -> None:
    """A file that this would not change stays byte for byte."""
    before = _read(path) if path.is_file() else {}
    after = {key: value for key, value in (before | changes).items() if key not in removed}
    if after != before:
        path.write_text(json.dumps(after, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes())
