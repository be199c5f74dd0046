"""Overhears LiteLLM's providers during a captured call, whichever framework is calling LiteLLM.

LiteLLM has no hook for a stream's own chunks, and a `Router` or a framework keeps the stream to
itself. So two of its methods are wrapped, the first time that a call is captured. They still do
all that they did.
"""

import functools
import sys
from contextlib import suppress
from typing import Any

from rftkit_adapters import _sending


def listen() -> None:
    streams = sys.modules.get("litellm.litellm_core_utils.streaming_handler")
    logs = sys.modules.get("litellm.litellm_core_utils.litellm_logging")
    with suppress(AttributeError):  # The agent does not use LiteLLM, or is still importing it.
        _wrap(streams.CustomStreamWrapper, logs.Logging)  # type: ignore[union-attr]


@functools.cache
def _wrap(stream_type: Any, log_type: Any) -> None:
    init = stream_type.__init__
    post_call = log_type.post_call

    @functools.wraps(init)
    def init_and_listen(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if sending := _sending.current():
            _listen_to(self, sending)

    @functools.wraps(post_call)
    def hear_and_log(self: Any, original_response: Any, *args: Any, **kwargs: Any) -> Any:
        if sending := _sending.current():
            sending.overheard.hear_body(original_response)
        return post_call(self, original_response, *args, **kwargs)

    stream_type.__init__ = init_and_listen
    log_type.post_call = hear_and_log


def _listen_to(stream: Any, sending: _sending.Sending) -> None:
    translate = stream.chunk_creator
    sending.overheard.begin()

    def hear_and_translate(chunk: Any) -> Any:
        # First, since translating changes the chunk.
        sending.overheard.hear(chunk)
        try:
            return translate(chunk=chunk)
        finally:
            # Some providers' chunks are text, whose ending only LiteLLM can read.
            sending.overheard.hear(None, getattr(stream, "received_finish_reason", None))

    stream.chunk_creator = hear_and_translate
