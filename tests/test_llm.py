import httpx
import pytest
from tenacity import RetryCallState

from rftkit.llm import retrying
from rftkit.rewards.judge.errors import JudgeFailure, Unusable


def busy(**headers):
    """A provider's 429, as the judge passes it on."""
    request = httpx.Request("POST", "http://127.0.0.1")
    response = httpx.Response(429, headers=headers)
    failure = JudgeFailure("busy")
    failure.__cause__ = httpx.HTTPStatusError("busy", request=request, response=response)
    return failure


@pytest.mark.parametrize(
    ("failure", "attempt", "least", "most"),
    [
        (busy(), 1, 1, 2),
        (busy(), 4, 8, 16),
        (busy(), 5000, 60, 60),
        (busy(**{"retry-after": "30"}), 1, 30, 30),
        (busy(**{"retry-after": "600"}), 1, 60, 60),
        (Unusable("no scores", "Sorry."), 4, 0, 0),
    ],
)
def test_the_wait_doubles_up_to_a_minute(failure, attempt, least, most):
    state = RetryCallState(None, None, (), {})
    state.attempt_number = attempt
    state.set_exception((type(failure), failure, None))
    wait = retrying(4, JudgeFailure, backoff=2).wait
    waits = {wait(state) for _ in range(50)}
    assert least <= min(waits) <= max(waits) <= most
    assert (len(waits) > 1) == (least < most)
