"""Which of a provider's routes generate text, and so must not be reached during a rollout."""

import re

import openai

from rftkit.errors import UsageError

COUNT_TOKENS = "/messages/count_tokens"
# Routes that go to the policy, each with the fields that limit the reply's length.
LIMIT_FIELDS = {
    "/chat/completions": ("max_tokens", "max_completion_tokens"),
    "/completions": ("max_tokens",),
    "/responses": ("max_output_tokens",),
    COUNT_TOKENS: ("max_tokens",),
}
# Routes where the provider runs a model on state of its own, or later, or over another protocol.
_UNSUPPORTED = re.compile(
    r"(^|/v1)/messages$|/(responses/compact|batches|decisions|chatkit/sessions"
    r"|evals/[^/]+/runs|graders/run|threads/([^/]+/)?runs(/[^/]+/submit_tool_outputs)?"
    r"|(realtime|live)/(calls|sessions|client_secrets)(/[^/]+/(accept|fork))?"
    r"|agents/(sessions(/[^/]+/events)?|automations(/[^/]+/invocations)?))$"
)


class UnsupportedCall(openai.OpenAIError, UsageError):
    """A call that cannot go to the policy, and so goes nowhere.

    It is an `OpenAIError` because OpenAI's client would retry any other that came from its HTTP
    client, and then call it a connection error.
    """

    # What the SDK reports if it ends the handler, so that the model is not blamed.
    rollout_cause = "bad_request"

    def __init__(self, refused: str) -> None:
        super().__init__(
            f"{refused} is not supported in a rollout: the policy cannot serve it, and the "
            "production model would answer unseen. Use chat completions or responses over HTTP. If "
            "the call is meant to stay out of training, put it inside "
            "`with rftkit.untrained():`."
        )


def is_model_call(method: str, url: str) -> bool:
    """Whether a request generates text. Embeddings, files, speech and the like do not."""
    path = _path(url)
    return method.upper() == "POST" and (
        path.endswith(tuple(LIMIT_FIELDS)) or bool(_UNSUPPORTED.search(path))
    )


def policy_route(url: str) -> str:
    """The policy's route for a generating one. Raises `UnsupportedCall` if it has none."""
    path = _path(url)
    for route in LIMIT_FIELDS:
        if path.endswith(route):
            return route
    raise UnsupportedCall(f"`POST {path}`")


def _path(url: str) -> str:
    return "/" + url.partition("?")[0].strip("/")
