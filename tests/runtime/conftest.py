import anthropic
import openai
import pytest

from tests.support.runtime import running


@pytest.fixture
async def h(tmp_path):
    async with running(tmp_path / "run") as harness:
        yield harness


@pytest.fixture
async def live(h):
    return await h.open()


@pytest.fixture
async def gpt(h, live):
    options = {"api_key": live.wire_id, "max_retries": 0, "_strict_response_validation": True}
    async with openai.AsyncOpenAI(base_url=f"{h.runtime.url}/v1", **options) as client:
        yield client


@pytest.fixture
async def claude(h, live):
    options = {"api_key": live.wire_id, "max_retries": 0, "_strict_response_validation": True}
    async with anthropic.AsyncAnthropic(base_url=h.runtime.url, **options) as client:
        yield client
