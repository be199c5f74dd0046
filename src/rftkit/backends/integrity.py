"""Whether a checkpoint's files are as they were written."""

import hashlib
import json
import zipfile
from collections.abc import Collection
from pathlib import Path

from rftkit.errors import UsageError

FORMAT_VERSION = 1
MANIFEST = "rftkit.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
TEMPLATE_FILE = "chat_template.jinja"
"""In a checkpoint only if the run began from an adapter with a template of its own."""


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum_of(path: Path) -> str:
    """A file's SHA-256, ignoring the base model's path, which a user edits after moving it."""
    if path.name != ADAPTER_FILES[0]:
        return digest_of(path)
    config = {**json.loads(path.read_bytes()), "base_model_name_or_path": None}
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def damage(folder: Path, only: Collection[str] = ()) -> str | None:
    """What is wrong with the checkpoint, in a sentence. `only` limits that to some files."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, digests = int(manifest["format_version"]), dict(manifest.get("sha256", {}))
    except (OSError, ValueError, KeyError, TypeError):
        return f"{folder / MANIFEST if folder.is_dir() else folder} is missing or damaged."
    if version > FORMAT_VERSION:
        raise UsageError(
            f"The checkpoint {folder} has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade rftkit."
        )
    for name in only or digests or _expected(folder):
        if problem := _problem(folder / name, digests.get(name)):
            return f"{folder / name} is damaged: {problem}."
    return None


def _expected(folder: Path) -> list[str]:
    """The files of a checkpoint from 0.1.0, which lists none."""
    found = {path.name for path in folder.glob("[!.]*") if path.is_file()}
    return sorted(found | set(ADAPTER_FILES if found & set(ADAPTER_FILES) else ()))


def _problem(path: Path, digest: str | None) -> str | None:
    try:
        if digest:
            return (
                None if checksum_of(path) == digest else f"its checksum is not that in {MANIFEST}"
            )
        _parse(path)
    except OSError as error:
        return "it is missing" if isinstance(error, FileNotFoundError) else str(error)
    except (ValueError, TypeError) as error:
        return f"it cannot be read whole ({error})"
    return None


def _parse(path: Path) -> None:
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".pt" and not zipfile.is_zipfile(path):
        raise ValueError("it does not end as an archive does")
    elif path.suffix == ".safetensors":
        from safetensors import SafetensorError, safe_open

        try:
            safe_open(path, "numpy")  # checks that the tensors fill the file exactly
        except SafetensorError as error:
            raise ValueError(error) from None
