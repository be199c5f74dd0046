"""Recognises an outage: an exception from a service that is unreachable, slow or overloaded.

The model is not blamed for one. Libraries share no base class for these, and the SDK imports none
of them, so they are known by their names and statuses. Worker processes run this file by its path,
in environments that may have no rftkit, so it imports the standard library alone.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress

OVERFLOW = "The prompt is too long: it exceeds the context window."
"""The start of the runtime's context-overflow error, which LiteLLM raises as a 503 in a stream."""

_TYPE_NAME = re.compile(
    r"Connect(ion\w*|or)?(Error|Exception|Failure|Closed)|Disconnect|Timed?[Oo]ut"
    r"|^SSL\w*Error$|^(Closed|Broken)ResourceError$"
    r"|Throttl|RateLimit|TooManyRequests|ServiceUnavailable|InternalServerError|BadGateway"
    r"|^(NetworkError|ReadError|WriteError|RemoteProtocolError|ProxyError|gaierror)$"
    r"|^(IncompleteRead|ClientPayloadError|ChunkedEncodingError|BrokenPipeError)$"
)
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# MCP's codes for a closed connection and a time-out, and gRPC's names for the same and for 429.
_MCP_CODES = (-32000, -32001, 408)
_GRPC_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")

TRANSIENT_STATUS = r"(408|429|5\d\d)\b"
"""The HTTP statuses after which the same request may succeed."""
# How HTTP clients begin their messages. An agent's own error may quote the model, so these count
# only at the very start, or after the name of a client's exception.
_CLIENT_MESSAGE = re.compile(
    r"((API\w*Error|HTTP\w*Error|Client\w*Error|URLError|OSError|EventLoopException): )?"
    rf"((Error code: |HTTP Error |(Server|Client) error '){TRANSIENT_STATUS}"
    rf"|{TRANSIENT_STATUS}( (Server|Client) Error|, message=| .*\(path: /)"
    r"|Connection (error\.|to \S+ failed)|Request timed out|timed out$"
    r"|All connection attempts failed"
    r"|(<urlopen error )?(timed out>|\[Errno -?\d+\] (Connect|Network is|No route|Name or|Tempor))"
    r"|HTTPS?ConnectionPool\(|Cannot connect to host|Could not connect to the endpoint"
    r"|(Read|Connect) timeout on endpoint"
    rf"|An error occurred \(({TRANSIENT_STATUS}|Throttl|TooManyRequests|ServiceUnavailable"
    r"|InternalServer))"
)
_LEADING_TYPE = re.compile(r"(?:\w+\.)*([A-Za-z_]\w*)(?:: | \(|$)")


def is_transient(status: object) -> bool:
    return isinstance(status, int) and bool(re.fullmatch(TRANSIENT_STATUS, f"{status:d}"))


def is_outage(error: BaseException) -> bool:
    """Whether the chain of `error` holds a connection error, a time-out, or a 408, 429 or 5xx."""
    return any(_is_outage(link) and not _is_overflow(link) for link in exception_chain(error))


def reads_as_outage(text: str) -> bool:
    """`is_outage` for an exception's text, with or without the name of its type in front."""
    named = _LEADING_TYPE.match(text)
    found = (named and _TYPE_NAME.search(named[1])) or _CLIENT_MESSAGE.match(text)
    return bool(found) and OVERFLOW not in text


def exception_chain(error: BaseException) -> Iterator[BaseException]:
    """`error` and everything that it wraps."""
    seen: set[int] = set()
    pending: list[object] = [error]
    while pending:
        link = pending.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += (link.__cause__, link.__context__, getattr(link, "original_exception", None))
            if isinstance(members := getattr(link, "exceptions", None), tuple):
                pending += members


def _is_overflow(link: BaseException) -> bool:
    return any(OVERFLOW in each for each in link.args if isinstance(each, str))


def _is_outage(link: BaseException) -> bool:
    names = [kind.__name__ for kind in type(link).__mro__]
    if any(map(_TYPE_NAME.search, names)):
        return True
    if isinstance(link, OSError) and link.errno in _UNREACHABLE:
        return True
    # LiteLLM gives a reply that fails its schema the status 500.
    if "APIResponseValidationError" in names or "JSONSchemaValidationError" in names:
        return False
    with suppress(Exception):  # Another library's property may raise anything.
        return _has_outage_code(link, names)
    return False


def _has_outage_code(link: BaseException, names: list[str]) -> bool:
    if "McpError" in names or "MCPError" in names:
        return getattr(getattr(link, "error", link), "code", None) in _MCP_CODES
    if "RpcError" in names:
        return link.code().name in _GRPC_CODES  # type: ignore[attr-defined]
    response = getattr(link, "response", None)
    if isinstance(response, dict):  # botocore's, in which throttling may be a 400
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return is_transient(status) or "Throttl" in str(response.get("Error", {}).get("Code"))
    places = ((each, name) for each in (link, response) for name in ("status_code", "status"))
    return any(is_transient(getattr(each, name, None)) for each, name in places)
