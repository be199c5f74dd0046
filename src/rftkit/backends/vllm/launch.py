"""A vLLM server that we start, on loopback, and that ends when we do."""

import asyncio
import os
import re
import secrets
import shutil
import socket
from pathlib import Path

import torch

from rftkit.backends.environment import TUNING
from rftkit.backends.settings import BackendSettings
from rftkit.backends.starting_point import StartingPoint
from rftkit.backends.vllm.client import Client
from rftkit.backends.vllm.memory_split import MemorySplit
from rftkit.errors import UsageError
from rftkit.files import make_private
from rftkit.processes import ChildProcess

_RESERVED_FLAGS = ("--host", "--port", "--uds", "--api-key", "--model", "--served-model-name")
_PARALLEL_FLAGS = (
    "--tensor-parallel-size",
    "-tp",
    "--pipeline-parallel-size",
    "-pp",
    "--data-parallel-size",
    "-dp",
)
_LOG_LINES = 20
_GRACE_SECONDS = 5


class ManagedServer:
    def __init__(self, settings: BackendSettings, run_dir: Path) -> None:
        self._settings = settings
        self._command = settings.command or ["vllm", "serve"]
        self._given = {re.split("[=.]", word)[0].replace("_", "-") for word in self._command}
        self._log = run_dir / "vllm.log"
        self._process: ChildProcess | None = None
        self._client: Client | None = None
        if taken := self._given.intersection(_RESERVED_FLAGS):
            raise UsageError(
                f"Remove {', '.join(sorted(taken))} from backend.command: rftkit chooses the "
                "server's model, address and key. To use a server of your own, set backend.url."
            )
        if not shutil.which(self._command[0]):
            raise UsageError(
                f"Cannot find the program {self._command[0]!r}. Install vLLM in an environment of "
                'its own and set backend.command = ["/that/environment/bin/vllm", "serve"], or '
                "set backend.url to a server that is running."
            )
        dtype = self._value_of("--dtype", r"\w+") or settings.dtype
        if dtype in ("float32", "float") and torch.cuda.is_available():
            raise UsageError(
                "On a GPU, vLLM applies adapters only in 16 bits, and not in float32. Remove "
                'backend.dtype, or keep it for the learner and add "--dtype=bfloat16" to '
                "backend.command."
            )

    @property
    def gpu_memory_utilization(self) -> float | None:
        """The command's own --gpu-memory-utilization."""
        found = self._value_of("--gpu-memory-utilization", r"\d*\.?\d+")
        return float(found) if found else None

    @property
    def names_tool_parser(self) -> bool:
        return "--tool-call-parser" in self._given

    @property
    def multi_gpu(self) -> bool:
        return not self._given.isdisjoint(_PARALLEL_FLAGS)

    async def start(self, split: MemorySplit, start: StartingPoint) -> Client:
        """Start the server, and return a client once it answers."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        client = self._client = Client(
            f"http://127.0.0.1:{port}/v1", secrets.token_urlsafe(32), self._settings.timeout
        )
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            **{name: value for name, value in os.environ.items() if TUNING.get(name) != value},
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_API_KEY": client.api_key,  # anybody on the machine can read a command line
        }
        if split.sleep_mode:
            environment["VLLM_SERVER_DEV_MODE"] = "1"  # which the routes for sleeping are part of
        command = self._arguments(port, split, start)
        try:
            with self._log.open("wb") as log:
                make_private(self._log)
                self._process = ChildProcess(
                    command, _GRACE_SECONDS, env=environment, stdout=log, stderr=log
                )
        except OSError as error:
            raise UsageError(
                f"Cannot start {command[0]}: {error}. Check backend.command."
            ) from None
        try:
            async with asyncio.timeout(self._settings.timeout):
                while not await client.answers():
                    if self._process.returncode is not None:
                        raise UsageError(await self.ended())
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise UsageError(
                f"vLLM was not ready after {self._settings.timeout:g} s. If it is only slow, "
                f"raise backend.timeout. {self._log_tail()}"
            ) from None
        return client

    async def ended(self) -> str:
        """Waits for the server to end, and says how it did."""
        assert self._process is not None
        code = await self._process.exited()
        status = code if code >= 0 else 128 - code  # a signal, as a shell reports it
        return f"vLLM ended with status {status}. {self._log_tail()}"

    async def close(self) -> None:
        if self._client:
            await self._client.close()
        if self._process:
            await asyncio.to_thread(self._process.stop)

    def _arguments(self, port: int, split: MemorySplit, start: StartingPoint) -> list[str]:
        defaults: dict[str, list[object]] = {
            "--enable-lora": [],
            "--max-lora-rank": [start.learner.vllm_rank],
            "--max-loras": [2],  # with overlap, two policy steps are sampled at once
            "--max-model-len": [split.learner.window],
            "--seed": [start.learner.seed % 2**32],
            "--logprobs-mode": ["processed_logprobs"],
            "--structured-outputs-config": ['{"backend": "guidance"}'],
            "--generation-config": ["vllm"],
            # The learner's files. Left to itself, vLLM prefers those in Mistral's own format.
            "--config-format": ["hf"],
            "--load-format": ["hf"],
            "--tokenizer-mode": ["hf"],
            "--host": ["127.0.0.1"],
            "--port": [port],
        }
        if split.share:
            defaults["--gpu-memory-utilization"] = [split.share]
        if split.sleep_mode:
            defaults["--enable-sleep-mode"] = []
        if self._settings.dtype:
            defaults["--dtype"] = [self._settings.dtype]
        words: list[object] = [*self._command]
        # `vllm serve` wants the model next, and the server's module wants it as a flag.
        if "serve" in words:
            words.insert(words.index("serve") + 1, start.base)
        else:
            words += ["--model", start.base]
        for flag, values in defaults.items():
            words += [] if flag in self._given else [flag, *values]
        return list(map(str, words))

    def _value_of(self, flag: str, pattern: str) -> str | None:
        found = re.search(f"{flag}[ =]({pattern})", " ".join(self._command).replace("_", "-"))
        return found[1] if found else None

    def _log_tail(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 4000))
            lines = log.read().decode(errors="replace").splitlines()
        return "\n".join([f"{self._log} ends:", *lines[-_LOG_LINES:]])
