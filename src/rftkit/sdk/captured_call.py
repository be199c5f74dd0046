"""Runs a handler's production call with its capture in context."""

import os
import random
from dataclasses import replace

from rftkit.sdk import context, results
from rftkit.sdk.capture.record import Capture
from rftkit.sdk.capture.writer import Writer, current_writer
from rftkit.sdk.handler_call import HandlerCall

# The agent may seed the module's own generator, or rely on its sequence.
_dice = random.SystemRandom()


def capture_id() -> str | None:
    """This production call's id, for `record_feedback`. None if the call is not being captured."""
    capture = context.current_data().capture
    return capture.id if capture else None


def captured_call() -> HandlerCall | None:
    """What runs a call outside training, or None if it needs nothing."""
    writer = current_writer()
    data = context.current_data()
    # A handler that another has called is part of that one's rollout or capture.
    if writer is None or data.rollout or data.in_production:
        return None
    return _CapturedCall(data, writer, Capture() if _is_drawn(writer) else None)


def _is_drawn(writer: Writer) -> bool:
    if not (text := os.environ.get("RFT_CAPTURE_RATE")):
        return True
    try:
        if 0 <= (rate := float(text)) <= 1:
            return _dice.random() < rate
    except ValueError:
        pass
    writer.drop(f"RFT_CAPTURE_RATE is {text!r}, and must be a number from 0 to 1, such as 0.1")
    return False


class _CapturedCall(HandlerCall):
    def __init__(self, data: context.ContextData, writer: Writer, capture: Capture | None) -> None:
        inside = replace(data, capture=capture, in_production=True)
        super().__init__(context.RolloutContext(inside, context.is_untrained(), None))
        self._writer, self._capture = writer, capture

    def _returned(self, result: object) -> None:
        self._submit(failed=isinstance(result, dict) and bool(results.failure_of(result)))

    def _raised(self, error: BaseException) -> None:
        # A reader that hangs up may well have had the whole reply.
        self._submit(failed=not isinstance(error, GeneratorExit))

    def _submit(self, failed: bool) -> None:
        if (capture := self._capture) and (capture.calls or capture.problem):
            capture.failed = failed
            self._writer.submit(capture)
