"""The runtime's errors, in one form that AWS's, OpenAI's and Anthropic's clients all read."""

from rftkit.errors import RunError
from rftkit.records import Json
from rftkit.runtime.wire_ids import scrub
from rftkit.sdk.outages import OVERFLOW

_MAX_MESSAGE = 1024

# By status: AWS's exception, then the error type that OpenAI's and Anthropic's clients expect.
_KINDS = {
    401: ("AccessDeniedException", "authentication_error"),
    403: ("AccessDeniedException", "permission_error"),
    404: ("ResourceNotFoundException", "not_found_error"),
    409: ("ConflictException", "invalid_request_error"),
    413: ("ValidationException", "request_too_large"),
    429: ("ThrottlingException", "rate_limit_error"),
}
_CLIENT_FAULT = ("ValidationException", "invalid_request_error")
_SERVER_FAULT = ("InternalServiceError", "api_error")


class ApiError(Exception):
    """An error that is sent to the agent as the reply to its request."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        retry: bool = False,
    ) -> None:
        self.message = scrub(message)[:_MAX_MESSAGE]
        self.status = status
        self.param = param
        self.code = code
        self.retry = retry
        default = _CLIENT_FAULT if status < 500 else _SERVER_FAULT
        self.aws_type, self.type = _KINDS.get(status, default)
        super().__init__(self.message)

    @property
    def body(self) -> Json:
        error: Json = {
            "message": self.message,
            "type": self.type,
            "param": self.param,
            "code": self.code,
        }
        if self.param == "thread":
            # On this, Anthropic's tool runner gives up threads and sends the whole history.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"Message": self.message, "type": "error", "error": error}

    @property
    def headers(self) -> dict[str, str]:
        return {"x-amzn-errortype": self.aws_type, "x-should-retry": str(self.retry).lower()}


class RolloutClosed(ApiError):
    """A call or report came after its rollout had stopped taking them."""


class UpstreamFailure(ApiError):
    """The model server gave no turn that could be recorded."""


class UpstreamRejected(UpstreamFailure):
    """The model server would not take the request, and would not if it were sent again."""


class ContextOverflow(UpstreamFailure):
    """The prompt does not fit the model's window."""

    def __init__(self, detail: str) -> None:
        # Strands, LangChain and LiteLLM each know this error by another phrase of this text.
        super().__init__(
            f"{OVERFLOW} This model's maximum context length is too short for it. {detail}",
            param="messages",
            code="context_length_exceeded",
        )
        self.detail = detail
        self.request: Json = {}  # As it went to the model server.


def as_api_error(error: ApiError | RunError) -> ApiError:
    # The store raises RunError, which in practice means a full disk.
    return error if isinstance(error, ApiError) else ApiError(str(error), 507)


def unsupported(field: str, reason: str) -> ApiError:
    """Refuse what could not be recorded, or trained on, exactly as it happened."""
    return ApiError(f"`{field}` is not supported: {reason}", param=field)
