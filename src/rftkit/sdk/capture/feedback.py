"""Rewards that come after a captured call has ended."""

import json
import time

from rftkit.errors import RunError, UsageError
from rftkit.sdk.capture.storage import FEEDBACK, Storage, name_of
from rftkit.sdk.capture.writer import current_writer
from rftkit.sdk.results import as_number


def record_feedback(id: str | None, reward: float) -> None:
    """Give a captured call a reward, in place of any earlier one. It is stored when this returns.

    `id` is what `capture_id()` gave, and None does nothing. It raises `UsageError` for a bad
    argument or without `RFT_CAPTURE`, and `RunError` if the reward cannot be stored.
    """
    reward = as_number(reward)
    if id is None:
        return
    if (writer := current_writer()) is None:
        raise UsageError("record_feedback needs RFT_CAPTURE. Set it as for the agent.")
    save_feedback(writer.storage, name_of(writer.root, id, FEEDBACK), reward)


def save_feedback(storage: Storage, name: str, reward: float) -> None:
    line = json.dumps({"reward": reward, "given_at": time.time()}) + "\n"
    try:
        storage.put(name, line.encode(), durable=True)
    except OSError as error:
        raise RunError(
            f"The feedback was not stored, as {name} cannot be written ({error.strerror or error})."
        ) from None
