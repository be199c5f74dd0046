"""Runs any program as the agent: one process for each rollout, in a working folder of its own."""

import asyncio
import os
import shutil
import tempfile
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.base import Dispatcher
from rftkit.dispatch.command_input import check_variables, environment, payload_line
from rftkit.dispatch.command_result import read_result, text_written
from rftkit.dispatch.crashes import failure_of_exit
from rftkit.dispatch.host.threads import in_thread
from rftkit.dispatch.outcomes import Outcome
from rftkit.errors import UsageError
from rftkit.processes import ChildProcess
from rftkit.records import Cause, Failure

MAX_OUTPUT_BYTES = 16 * 2**20
_KEPT_ERROR_BYTES = 2**16
_READ_BYTES = 2**20


class CommandDispatcher(Dispatcher):
    """Gives `agent.command` the payload on standard input, and reads the result that it prints."""

    async def _start(self, endpoint: str) -> None:
        check_variables(self._settings)
        program, *arguments = self._settings.command or [""]
        self._command = [
            _find_program(program, self._root),
            *(_located(argument, self._root) for argument in arguments),
        ]

    async def _run(self, assignment: Assignment, cleanup: AsyncExitStack) -> Outcome:
        scratch = tempfile.TemporaryDirectory(prefix="rftkit-rollout-", ignore_cleanup_errors=True)
        cleanup.push_async_callback(in_thread, scratch.cleanup)
        folder = Path(scratch.name)
        with ExitStack() as files:
            output = files.enter_context(_Pipe(MAX_OUTPUT_BYTES))
            errors = files.enter_context(_Pipe(_KEPT_ERROR_BYTES))
            payload = await _standard_input(payload_line(self._settings, assignment), files)
            process = ChildProcess(
                self._command,
                cwd=folder,
                env=environment(self._settings, assignment, folder),
                stdin=payload,
                stdout=output.write_end,
                stderr=errors.write_end,
            )
            cleanup.push_async_callback(in_thread, process.stop)
            exited = process.exited()
            await asyncio.wait([exited, output.overflowed], return_when=asyncio.FIRST_COMPLETED)
            printed, complaints = output.text(), errors.text()
        if output.overflowed.done():
            return Failure(
                Cause.AGENT_ERROR,
                f"The command printed more than {MAX_OUTPUT_BYTES // 2**20} MiB. Print only its "
                "result, and send logs to standard error.",
            )
        written = text_written(assignment.replies())
        outcome = read_result(printed, written, has_grader=bool(self._settings.grader))
        if isinstance(outcome, Failure):  # It has said why, which its status cannot.
            return outcome
        if exited.result():
            # Without the folder's name, the rollouts that fail alike have one message.
            complaints = complaints.replace(str(folder), "<working folder>")
            return failure_of_exit(exited.result(), complaints, written)
        return replace(outcome, folder=folder, may_report_later=False)


class _Pipe:
    """A pipe that is read as it fills, and keeps only its last `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._kept = limit, bytearray()
        self._loop = asyncio.get_running_loop()
        self.overflowed: asyncio.Future[int] = self._loop.create_future()

    def __enter__(self) -> "_Pipe":
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self._loop.add_reader(self._read_end, self._read)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._read_end)
        os.close(self._read_end)
        os.close(self.write_end)

    def text(self) -> str:
        """All that has been written. It waits for no end of file, which a daemon could hold up."""
        self._read()
        return self._kept.decode(errors="replace")

    def _read(self) -> None:
        with suppress(BlockingIOError):
            self._kept += os.read(self._read_end, _READ_BYTES)
        if len(self._kept) > self._limit:
            del self._kept[: -self._limit]
            if not self.overflowed.done():
                self.overflowed.set_result(self._limit)


def _find_program(name: str, root: Path) -> str:
    # Links are left unresolved: a virtual environment's interpreter is one.
    beside = (root / Path(name).expanduser()).absolute()
    if found := shutil.which(beside if "/" in name else name):
        return str(Path(found).absolute())
    if beside.is_file():
        fix = f'Name its interpreter first, or make it executable and write "./{beside.name}".'
    elif " " in name:
        fix = 'No shell splits it, so give each word apart, as in ["node", "agent.js"].'
    else:
        fix = "Install it, or give its path from the config's folder."
    where = f"at {beside}" if "/" in name else "on the PATH"
    raise UsageError(f"agent.command runs {name!r}, but there is no such program {where}. {fix}")


def _located(argument: str, root: Path) -> str:
    """An argument that is a path from `root` made absolute, since the program starts elsewhere."""
    path = (root / argument).absolute()
    # A bare word that happens to name a folder, such as "test", is more likely a subcommand.
    is_path = Path.exists if argument.startswith(("./", "../")) else Path.is_file
    with suppress(OSError):  # Text that is too long to be a name.
        return str(path) if is_path(path) else argument
    return argument


async def _standard_input(payload: bytes, files: ExitStack) -> IO[bytes]:
    """A pipe that is filled as the program reads. A file could be read again by the model."""
    read_end, write_end = os.pipe()
    reader = files.enter_context(os.fdopen(read_end, "rb", buffering=0))
    writer = files.enter_context(os.fdopen(write_end, "wb", buffering=0))
    pipe, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, writer)
    pipe.write(payload)
    pipe.close()  # once all is written
    files.callback(_drop_unwritten, pipe)
    return reader


def _drop_unwritten(pipe: asyncio.WriteTransport) -> None:
    if pipe.get_write_buffer_size():
        pipe.abort()
