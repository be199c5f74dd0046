"""Compiles the C kernels for this very processor. It needs no torch, so it can begin sooner."""

import os
import shlex
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

# GCC's OpenMP is the one that torch has loaded, so the kernels run on torch's own threads.
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_SECONDS = 120

_begun: list[Future[bytes]] = []


def begin() -> None:
    """Start on the next `shared_library`, which takes a few seconds of one core."""
    _begun.append(ThreadPoolExecutor(1).submit(_compile))


def shared_library() -> bytes:
    """The file's contents. It raises OSError, ValueError or SubprocessError with the cause."""
    return _begun.pop().result() if _begun else _compile()


def _compile() -> bytes:
    sources = sorted(map(str, Path(__file__).parent.glob("csrc/*.c")))
    compiler, *own_flags = shlex.split(os.environ.get("CC", "")) or ["gcc"]
    # Nothing is cached, as a home folder may be shared by machines with other processors.
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernels.so")
        command = [compiler, *_FLAGS, *own_flags, *sources, "-o", str(output), "-lm"]
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS)
        if not done.returncode:
            return output.read_bytes()
    said = done.stderr.decode(errors="replace").strip()[:300]
    raise subprocess.SubprocessError(said or f"{compiler} exited with status {done.returncode}")
