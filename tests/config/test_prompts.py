"""The options that a run's recorded prompt format gives."""

from types import SimpleNamespace

import pytest

from rftkit.config.prompts import request_options
from rftkit.errors import UsageError
from rftkit.runtime.options import PROMPT_FORMAT


def options(kind, prompt_format, recorded):
    config = {"backend": {"kind": kind}, "model_options": {"chat_template_kwargs": {}}}
    store = SimpleNamespace(run=lambda: {"chat_format": recorded})
    return request_options(config, prompt_format, store)


@pytest.mark.parametrize(
    ("kind", "prompt_format", "recorded", "chat_format", "ignores_thinking"),
    [
        ("vllm", 2, "qwen-xml", "qwen-xml", False),
        ("art-local", 2, "auto", "0.2.0", False),
        ("tinker", 2, "auto", "0.2.0", True),
        ("tinker", 2, "0.2.0", "0.2.0", True),
        ("tinker", 3, "hermes", "hermes", False),
    ],
)
def test_a_run_that_chose_no_format_stays_with_its_servers(
    kind, prompt_format, recorded, chat_format, ignores_thinking
):
    found = options(kind, prompt_format, recorded)
    assert (found.chat_format, "thinking" in found.ignored) == (chat_format, ignores_thinking)


def test_a_run_of_a_later_release_is_refused():
    with pytest.raises(UsageError, match="Upgrade rftkit"):
        options("embedded", PROMPT_FORMAT + 1, "hermes")
