"""Builds the HTTP replies that Bedrock would send, so that botocore's own parser reads them."""

import io
import json
import struct
import uuid
import zlib
from collections.abc import Iterable
from typing import Any

import urllib3
from botocore.awsrequest import AWSResponse
from botocore.endpoint import convert_to_response_dict
from botocore.parsers import create_parser

from rftkit_adapters._messages_call import CallFailed
from rftkit_adapters._request_reader import Json

_ERRORS = {
    401: ("AccessDeniedException", 403),
    403: ("AccessDeniedException", 403),
    404: ("ResourceNotFoundException", 404),
    408: ("ModelTimeoutException", 408),
    429: ("ThrottlingException", 429),
    503: ("ServiceUnavailableException", 503),
}
_CLIENT_FAULT, _SERVER_FAULT = ("ValidationException", 400), ("InternalServerException", 500)
_STRING_HEADER = 7

AwsReply = tuple[AWSResponse, Json]
"""What botocore's `_make_request` returns: the HTTP reply, and what it parsed to."""


def json_reply(
    operation: Any, body: Json, headers: Json | None = None, status: int = 200
) -> AwsReply:
    headers = {"content-type": "application/json", **(headers or {})}
    return _parsed(operation, status, headers, json.dumps(body).encode())


def stream_reply(operation: Any, events: Iterable[tuple[str, Json]]) -> AwsReply:
    headers = {
        "content-type": "application/vnd.amazon.eventstream",
        "x-amzn-bedrock-content-type": "application/json",
    }
    return _parsed(operation, 200, headers, b"".join(_frame(*event) for event in events))


def error_reply(operation: Any, failure: CallFailed) -> AwsReply:
    other = _CLIENT_FAULT if failure.status < 500 else _SERVER_FAULT
    code, status = _ERRORS.get(failure.status, other)
    message = failure.message
    if failure.code == "context_length_exceeded":
        # Agents know by these words of Bedrock's that they should trim their history.
        message = f"Input is too long for requested model. {message}"
    http, parsed = json_reply(operation, {"message": message}, {"x-amzn-errortype": code}, status)
    return http, parsed | {"message": message}


def _parsed(operation: Any, status: int, headers: Json, body: bytes) -> AwsReply:
    headers = {**headers, "content-length": str(len(body)), "x-amzn-requestid": str(uuid.uuid4())}
    raw = urllib3.HTTPResponse(io.BytesIO(body), status=status, preload_content=False)
    http = AWSResponse(None, status, headers, raw)
    response = convert_to_response_dict(http, operation)
    parsed = create_parser("rest-json").parse(response, operation.output_shape)
    parsed["ResponseMetadata"]["RetryAttempts"] = 0
    return http, parsed


def _frame(kind: str, event: Json) -> bytes:
    """One message of AWS's event stream encoding, which botocore can read but not write."""
    named = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s",
            *(len(name), name.encode(), _STRING_HEADER, len(value), value.encode()),
        )
        for name, value in named.items()
    )
    payload = json.dumps(event).encode()
    lengths = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    return _with_checksum(_with_checksum(lengths) + headers + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
