"""Copies a run's figures to TensorBoard, MLflow or W&B.

Each library runs in a process of its own, so neither its imports nor its retries can hold training
up. The store is the source: what a tracker has not had is sent later, by a later run if need be.
"""

import asyncio
import json
import math
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, cast

from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.errors import RunError, UsageError
from rftkit.records import Eval, Json, Step
from rftkit.rollouts.agent_metrics import PREFIX
from rftkit.runtime.wire_ids import scrub
from rftkit.store import Store
from rftkit.store.run_record import RunRecord

RETRY_SECONDS = 30.0
# How long the end of a run waits for the trackers, by how it ended.
CLOSING_SECONDS = {"completed": 30.0, "failed": 5.0, "stopped": 5.0}

_SCRIPT = Path(__file__).with_name("tracker_process.py")
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
_SENT_LATER = "Run the same command later to send what it lacks."


class _TrackerError(Exception):
    """A tracker's library failed. `missing` says that it is not installed."""

    def __init__(self, error: str, missing: bool = False) -> None:
        super().__init__(scrub(error).rstrip("."))
        self.missing = missing


async def require_trackers(config: Config, run_dir: Path) -> None:
    """Raise `UsageError` if a tracker lacks its package, its address or its key."""

    async def require(kind: str) -> None:
        try:
            async with _tracker_process(kind, config, run_dir):
                pass
        except _TrackerError as error:
            fix = f" Run: pip install 'rftkit[{kind}]'" if error.missing else ""
            raise UsageError(f"metrics.{kind} cannot be used. {error}.{fix}") from None

    await all_of(require(kind) for kind, target in config.metrics if target)


class Trackers:
    """Keeps the configured trackers up to date while the block of `sending` runs."""

    def __init__(self, config: Config, store: Store, warn: Callable[[str], None]) -> None:
        self._store, self._points = store, list[Json]()
        self._added: set[tuple[type, int]] = set()
        kinds = [kind for kind, target in config.metrics if target]
        self._senders = [_Sender(kind, config, self._points, store, warn) for kind in kinds]

    def add(self, record: Step | Eval) -> None:
        """Queue the figures of a record that is already in the store. It returns at once."""
        # A validation that is made again must not shift the count of points that a tracker has had.
        if self._senders and (key := (type(record), record.step)) not in self._added:
            self._added.add(key)
            self._points.append({"step": record.step, "values": _values(record)})
            for sender in self._senders:
                sender.wake.set()

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        records: list[Step | Eval] = [*self._store.steps(), *self._store.evals()]
        for record in sorted(records, key=lambda each: each.step):
            self.add(record)
        tasks = {sender: asyncio.create_task(sender.keep_sending()) for sender in self._senders}
        status = "failed"
        try:
            yield
            status = "completed"
        except asyncio.CancelledError:
            status = "stopped"
            raise
        finally:
            await asyncio.gather(*(sender.close(task, status) for sender, task in tasks.items()))


class _Sender:
    """Sends `points` to one tracker. The run's record keeps its id there, and how many it has."""

    def __init__(
        self,
        kind: str,
        config: Config,
        points: list[Json],
        store: Store,
        warn: Callable[[str], None],
    ) -> None:
        self._kind, self._config, self._points = kind, config, points
        self._store, self._warn = store, warn
        self._state = cast(Json, store.run().get(kind, {"id": None, "sent": 0}))
        self._sent_before = self._state["sent"]
        self._status: str | None = None
        self._closing, self.wake = asyncio.Event(), asyncio.Event()

    async def keep_sending(self) -> None:
        """Send until `close`, starting over after each failure, and once more at the end."""
        warned = is_last = False
        while not is_last:
            is_last = self._closing.is_set()
            try:
                await self._send_all()
                return
            except _TrackerError as error:
                if is_last or not warned:
                    then = _SENT_LATER if is_last else "Training goes on, and it is tried again."
                    self._warn(f"Could not send metrics to {self._kind}: {error}. {then}")
                warned = True
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), RETRY_SECONDS)

    async def close(self, sending: asyncio.Task[None], status: str) -> None:
        self._status = status
        self._closing.set()
        self.wake.set()
        try:
            await asyncio.wait_for(sending, CLOSING_SECONDS[status])
        except TimeoutError:
            self._warn(f"{self._kind} is not answering. {_SENT_LATER}")
            if self._kind == "wandb":  # It takes points at once, and uploads them when it can.
                await self._remember(sent=self._sent_before)

    async def _send_all(self) -> None:
        async with _tracker_process(self._kind, self._config, self._store.run_dir) as ask:
            id_ = await ask({"earlier": self._state["id"], "settings": _settings(self._config)})
            if id_ != self._state["id"]:
                self._sent_before = 0
                await self._remember(id=id_, sent=0)
            while (sent := self._state["sent"]) < len(self._points) or not self._status:
                if sent < len(self._points):
                    await ask(self._points[sent])
                    await self._remember(sent=sent + 1)
                else:
                    self.wake.clear()
                    await self.wake.wait()
            await ask({"status": self._status})

    async def _remember(self, **changes: object) -> None:
        self._state |= changes
        with suppress(RunError):  # A full disk is for the loop to report.
            await self._store.set_run(**cast(RunRecord, {self._kind: self._state}))


@asynccontextmanager
async def _tracker_process(
    kind: str, config: Config, run_dir: Path
) -> AsyncIterator[Callable[[Json], Awaitable[Any]]]:
    """Start a tracker's process, which checks its set-up. Yields the function that talks to it."""
    try:
        # In a session of its own, so that Ctrl-C leaves it time to say how the run ended.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", _SCRIPT),
            env={**_QUIET, **os.environ},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise _TrackerError(f"Its process could not start: {error}") from None
    stdin, stdout = process.stdin, process.stdout
    assert stdin and stdout

    async def ask(message: Json) -> Any:
        try:
            stdin.write(json.dumps(message).encode() + b"\n")
            await stdin.drain()
            answer = json.loads(await stdout.readline())
        except (OSError, ValueError):
            raise _TrackerError("Its process ended") from None
        if "error" in answer:
            raise _TrackerError(**answer)
        return answer["result"]

    try:
        target = getattr(config.metrics, kind)
        await ask({"kind": kind, "target": target, "run_dir": str(run_dir.resolve())})
        yield ask
    finally:
        stdin.close()
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


def _values(record: Step | Eval) -> dict[str, float]:
    figures: dict[str, float | None] = {"reward": record.reward_mean}
    figures |= {_safe_name(name): value for name, value in record.metrics.items()}
    if isinstance(record, Step):
        outcomes = list(record.groups.values())
        figures |= {"seconds": record.seconds, "trained_tokens": record.trained_tokens}
        figures |= {f"groups_{how}": outcomes.count(how) for how in ("trained", "flat", "failed")}
    else:
        figures["pass_at_1"] = record.pass_at_1
    split = "train" if isinstance(record, Step) else "validation"
    figures["failures"] = sum(record.failures.values())
    figures["misses"] = sum(record.misses.values())
    figures["environment_failures"] = sum(record.environment_failures.values())
    values = {f"{split}/{name}": value for name, value in figures.items()}
    values |= {f"{split}_failures/{cause}": count for cause, count in record.failures.items()}
    return {k: float(v) for k, v in values.items() if v is not None and math.isfinite(v)}


def _safe_name(name: str) -> str:
    """MLflow refuses a whole point for one odd character in the name of a handler's metric."""
    own = name.removeprefix(PREFIX)
    return name if own == name else PREFIX + re.sub(r"[^\w -]", "_", own)


def _settings(config: Config) -> Json:
    """The settings to log with a run: only the tables that hold no address, key or task."""
    tables = config.model_dump(mode="json", include={"train", "sampling", "eval"})
    flat = {
        f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()
    }
    return {"model": config.model} | {k: v for k, v in flat.items() if v is not None}
