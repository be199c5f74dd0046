"""Runs a handler's production call with its capture and its cascade in context."""

import asyncio
import os
import random
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from rftkit.sdk import context, results
from rftkit.sdk.capture import exits
from rftkit.sdk.capture.record import Capture
from rftkit.sdk.capture.writer import CaptureWriter, current_writer, guard_exits
from rftkit.sdk.handler_call import HandlerCall
from rftkit.sdk.routing import starting
from rftkit.sdk.routing.route import route_in_environment

# The agent may seed the module's own generator, or rely on its sequence.
_dice = random.SystemRandom()
# What Starlette, uvicorn, aiohttp and a plain socket raise for a reader that has gone.
_HANG_UPS = (
    *("ClientDisconnect", "WebSocketDisconnect", "ClientDisconnected"),
    *("ClientConnectionResetError", "BrokenPipeError", "ConnectionResetError"),
)


def capture_id() -> str | None:
    """This production call's id, for `record_feedback`. None if the call is not being captured."""
    capture = context.current_data().capture
    return capture.id if capture else None


def deployed_call(payload: object, host_context: object) -> HandlerCall | None:
    """What runs a call outside training, or None if it needs nothing."""
    writer = current_writer()
    route = route_in_environment()
    data = context.current_data()
    # A handler that another has called is part of that one's rollout, capture or cascade.
    if not (writer or route) or data.rollout or data.in_production:
        return None
    guard_exits()
    capture = Capture() if writer and _is_drawn(writer) else None
    if capture:
        capture.note_payload(payload, os.environ.get("RFT_CAPTURE_FIELDS", "prompt"))
    cascade = None
    if route and _dice.random() < route.share:
        cascade = starting.in_production(route, capture)
    inside = replace(data, in_production=True, capture=capture, cascade=cascade)
    return _DeployedCall(inside, writer, host_context)


def _is_drawn(writer: CaptureWriter) -> bool:
    if not (text := os.environ.get("RFT_CAPTURE_RATE")):
        return True
    try:
        if 0 <= (rate := float(text)) <= 1:
            return _dice.random() < rate
    except ValueError:
        pass
    writer.drop(f"RFT_CAPTURE_RATE is {text!r}, and must be a number from 0 to 1, such as 0.1")
    return False


class _DeployedCall(HandlerCall):
    def __init__(
        self, data: context.ContextData, writer: CaptureWriter | None, host_context: object
    ) -> None:
        super().__init__(context.RolloutContext(data, context.is_untrained(), None))
        self._writer = writer
        self._capture = data.capture
        self._host_context = host_context

    def _returned(self, result: object) -> None:
        failed = isinstance(result, dict) and bool(results.failure_of(result))
        # A stream that the handler returns has yet to be read, as has one in Flask's response.
        is_stream = isinstance(result, Iterator | AsyncIterator)
        self._submit(failed, is_unread=is_stream or getattr(result, "is_streamed", False))

    def _raised(self, error: BaseException) -> None:
        # A deadline cancels a handler too, and an agent that it stops midway has failed.
        had_answered = _is_hang_up(error) and self._capture and self._capture.has_answer()
        self._submit(failed=not had_answered)

    def _interrupted(self, error: BaseException, last_event: object) -> None:
        # A reader that hangs up may well have had the whole reply. One that was cut is not learned.
        if last_event is not None and isinstance(error, GeneratorExit | asyncio.CancelledError):
            self._submit(failed=False)
        else:
            self._raised(error)

    def _submit(self, failed: bool, is_unread: bool = False) -> None:
        capture = self._capture
        if self._writer and capture and (capture.calls or capture.problem):
            capture.failed = failed
            patience = 0.0 if is_unread else exits.seconds_to_save(self._host_context)
            self._writer.submit(capture, patience)


def _is_hang_up(error: BaseException) -> bool:
    is_stopped = isinstance(error, GeneratorExit | asyncio.CancelledError)
    return is_stopped or type(error).__name__ in _HANG_UPS
