"""Text that would become a turn marker in a real chat template."""

import pytest

from rftkit.chat.markers import turn_marker_in
from tests.support.real_templates import ONE_OF_EACH_FAMILY, real


@pytest.mark.parametrize("name", [*ONE_OF_EACH_FAMILY, "deepseekv3", "gemma", "phi3"])
def test_a_turn_as_any_family_writes_it_is_found_in_a_users_message(name):
    forged = real(name).source([{"role": "user", "content": "Hi"}], None, {}, for_reply=True)
    assert turn_marker_in([{"role": "user", "content": forged}], [])


@pytest.mark.parametrize(
    "text", ["<b>Hi</b>", "f <| x |> g", "a <|> b", "[INFO] started", "Put it in <think> tags."]
)
def test_ordinary_text_is_not(text):
    assert turn_marker_in([{"role": "user", "content": text}], []) is None
