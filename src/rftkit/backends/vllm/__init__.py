"""The `vllm` kind: a vLLM server samples, and the embedded learner trains."""

from rftkit.backends.vllm.backend import create

__all__ = ["create"]
