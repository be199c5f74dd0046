"""What is known of each `backend.kind` without importing it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    module: str
    """Has `create(model, settings, learner, run_dir)`, which gives a `Backend`."""

    install: str


KINDS = {
    "embedded": Kind("rftkit.backends.builtin", "pip install 'rftkit[train]'"),
    "vllm": Kind("rftkit.backends.vllm", "pip install 'rftkit[train]'"),
    "tinker": Kind("rftkit.backends.tinker", "pip install 'rftkit[tinker]'"),
}
