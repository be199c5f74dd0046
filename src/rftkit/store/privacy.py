"""Keeps a run's folder to its owner, since it holds tasks and whole conversations."""

from pathlib import Path

from rftkit.files import make_private

# All that rftkit has ever put at the top of a run's folder.
_OURS = (
    *("store.db", "store.db-wal", "store.db-shm", "store.lock", "backend.json", "tokenizer.json"),
    *("checkpoints", "best", "latest", "warm_start", "tasks", "gates", "measured", "art"),
    *(".mirror", ".mirrored", ".vllm", "vllm.log", "tensorboard", "wandb"),
)


def protect(run_dir: Path) -> None:
    """Closes a run's own files to other users, and its folder unless that holds other things.

    A user may name a project's folder or a shared one as the run's, and others may need that.
    """
    entries = list(run_dir.iterdir())
    ours = [entry for entry in entries if entry.name in _OURS]
    if len(ours) == len(entries):
        make_private(run_dir)
    for entry in ours:
        if not entry.is_symlink():
            make_private(entry)
