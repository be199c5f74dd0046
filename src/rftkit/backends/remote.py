"""What a run must remember of a model that a service holds, in `backend.json`."""

import re
import secrets
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rftkit.errors import UsageError
from rftkit.files import save_in_run
from rftkit.store.ownership import Ownership

FILE_NAME = "backend.json"


class RemoteJob(BaseModel):
    """An update that may have reached the service. It has no `id` until the service answers."""

    after_step: int
    id: str | None = None
    supervised: bool = False


class _State(BaseModel):
    name: str
    job: RemoteJob | None = None
    throwaway: bool = False


class RemoteRecord:
    """The model's name at the service, its unfinished job, and whether to delete it at the end."""

    def __init__(self, run_dir: Path) -> None:
        self.path, self._ownership = run_dir.absolute() / FILE_NAME, Ownership(run_dir)
        # Many runs are called "default", and a service would give them all the same model.
        stem = re.sub(r"[^a-z0-9]+", "-", run_dir.resolve().name.lower())[:40].strip("-")
        self.state = _State(name=f"{stem or 'run'}-{secrets.token_hex(4)}")
        try:
            self.state = _State.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValidationError):
            raise UsageError(
                f"{self.path} cannot be read. Restore it, or start a new run with --run-dir."
            ) from None

    def save(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        self._ownership.check()
        save_in_run(self.path, [self.state.model_dump_json().encode()])
