"""Reads why a command failed from its exit status and the end of its standard error."""

import re
import signal

from rftkit.records import Cause, Failure
from rftkit.sdk.outages import TRANSIENT_STATUS, reads_as_outage

_SHOWN_CHARS, _HEADLINE_CHARS = 1_400, 300
# A program does not send these to itself: the system or an operator ended it.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

# Python's report begins with a traceback that continues no other, and Node's with a line of source.
_REPORT = re.compile(r"(?<!:\n\n)^Traceback \(most|^\S+:\d+\n.*\n *\^+$", re.MULTILINE)
# Python names an exception below its frames. Node names it above them, and so each of its causes.
_PYTHON_EXCEPTION = re.compile(r"^Traceback \(most.*\n(?: .*\n)+(.+)", re.MULTILINE)
_NODE_EXCEPTION = re.compile(r"^ *(?:\[?cause\]?: )?(?!at )(\S.*)\n +at ", re.MULTILINE)
_NODE_OUTAGE = re.compile(
    r"\w*Error: (fetch failed|socket hang up|Connection error|Request timed out"
    rf"|{TRANSIENT_STATUS} "
    r"|(connect|read|write|getaddrinfo) E[A-Z_]+\b)"
)


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def failure_of_exit(status: int, stderr: str, written: str) -> Failure:
    """The failure of a command that ended with `status`, which is negative for a signal.

    `written` is all that its model wrote.
    """
    stderr = stderr.strip()
    raised = _exceptions(stderr)
    ending = describe_exit(status)
    text = f"The command {ending}, with nothing on standard error."
    if stderr:
        headline = f" ({raised[0][:_HEADLINE_CHARS]})" if raised else ""
        cut = "... " * (len(stderr) > _SHOWN_CHARS)
        text = f"The command {ending}{headline}. Its standard error: {cut}{stderr[-_SHOWN_CHARS:]}"
    # Other lines are logs, which may quote the model, and so must not excuse it.
    evidence = raised or [stderr.rpartition("\n")[2]]
    evidence = [line for line in evidence if not _is_models(line, written)]
    outage = any(reads_as_outage(line) or _NODE_OUTAGE.match(line) for line in evidence)
    is_environments = outage or -status in _FROM_OUTSIDE
    return Failure(Cause.ENVIRONMENT_ERROR if is_environments else Cause.AGENT_ERROR, text)


def _is_models(line: str, written: str) -> bool:
    """Whether the model wrote this line, or the message of the exception that it names."""
    message = line.partition(": ")[2]
    return line in written or (bool(message) and message in written.splitlines())


def _exceptions(stderr: str) -> list[str]:
    """The exception that ended a Python or Node program and then its causes, a line for each."""
    start = max((found.start() for found in _REPORT.finditer(stderr)), default=0)
    report = stderr[start:]
    return _PYTHON_EXCEPTION.findall(report)[::-1] or _NODE_EXCEPTION.findall(report)
