import pytest

from rftkit.errors import UsageError
from rftkit.keys import read_key, without_key, without_url_secrets
from rftkit.llm import Llm, LlmSettings


def test_a_key_is_trimmed_and_an_unset_one_is_empty(monkeypatch):
    monkeypatch.setenv("SOME_KEY", " hush\r\n")
    assert read_key("SOME_KEY") == "hush"
    monkeypatch.delenv("SOME_KEY")
    assert read_key("SOME_KEY") == ""


@pytest.mark.parametrize("key", ["hush\nhush", "hush\x1b", "“hush”"])
def test_a_key_that_no_header_can_carry_is_named_and_not_shown(monkeypatch, key):
    monkeypatch.setenv("SOME_KEY", key)
    with pytest.raises(UsageError, match="SOME_KEY must be one line") as refusal:
        read_key("SOME_KEY")
    assert "hush" not in str(refusal.value)


def test_without_a_key_nothing_is_hidden():
    assert without_key("hush, hush", "hush") == "[hidden], [hidden]"
    assert without_key("hush", "") == without_key("hush", None) == "hush"


def test_a_named_key_for_litellm_is_trimmed(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "hush\n")
    url = "http://127.0.0.1:9/v1"
    llm = Llm(LlmSettings(model="openai/any", api_base=url, api_key_env="SOME_KEY"), "--model")
    assert (llm.api_key, llm.explain(ValueError("not hush"))) == ("hush", "not [hidden]")


def test_the_key_that_litellm_finds_itself_is_hidden_too(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "hush")
    llm = Llm(LlmSettings(model="anthropic/any", api_base="http://127.0.0.1:9"), "--model")
    assert llm.explain(ValueError("not hush")) == "not [hidden]"


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:{}@db/orders",
        "https://{}@example.com/repository",
        "https://example.com/?q=1&accessToken={}#top",
        "https://example.com/?X-Amz-Signature={}&authKey={}",
    ],
)
def test_a_urls_secrets_are_hidden(text):
    secret = "0123456789abcdefghij" if "//{}" in text else "a/b@c"
    assert without_url_secrets(text.replace("{}", secret)) == text.replace("{}", "[hidden]")


@pytest.mark.parametrize(
    "text",
    [
        '{"url":"http://localhost:8000","email":"a@b.c"}',
        "http://localhost:8000/users/a@b.c",
        "ssh://git@example.com/?country_code=1&sort_key=2&max_tokens=3",
    ],
)
def test_its_other_parts_are_not(text):
    assert without_url_secrets(text) == text
