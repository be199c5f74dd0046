"""Posts a report to the service over pooled connections, and retries it until a deadline."""

import functools
import json
import os
import time
import uuid
from contextlib import suppress
from typing import Any

import tenacity
import urllib3

from rftkit.errors import RftError
from rftkit.sdk import endpoints
from rftkit.sdk.credentials import tokens
from rftkit.sdk.outages import is_transient
from rftkit.sdk.payload import Address
from rftkit.sdk.service_errors import FeedbackError

_KEPT_CONNECTIONS = 128
_ATTEMPT_SECONDS = 20.0
_backoff = tenacity.wait_random_exponential(multiplier=0.05, max=5)


class _Retryable(FeedbackError):
    retry_after = 0.0


def post(address: Address, path: str, fields: dict[str, Any], seconds: float) -> None:
    """Returns once the service has accepted the call, or raises `FeedbackError`."""
    call = _Call(address, path, fields, seconds)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_Retryable), stop=call.stop, wait=call.wait
    )
    try:
        retrying(call.attempt)
    except tenacity.RetryError as error:
        last = error.last_attempt.exception()
        assert isinstance(last, _Retryable)
        raise FeedbackError(
            f"{last} (gave up after attempt {error.last_attempt.attempt_number}). Check that the "
            "agent can reach the runtime, or raise RFT_FEEDBACK_DEADLINE.",
            last.status,
        ) from None


class _Call:
    """One report, with the `stop` and `wait` rules that tenacity retries it by."""

    def __init__(self, address: Address, path: str, fields: dict[str, Any], seconds: float) -> None:
        self._address = address
        self._url = address.endpoint + path
        self._ends_at = time.monotonic() + seconds
        self._signed_again = False
        # Every attempt has the same token, so a call whose reply was lost counts once.
        names = {"JobArn": address.job_arn, "TrajectoryId": address.wire_id}
        self._body = json.dumps({**names, **fields, "ClientToken": str(uuid.uuid4())}).encode()

    def _seconds_left(self) -> float:
        return max(self._ends_at - time.monotonic(), 0.0)

    def stop(self, _: tenacity.RetryCallState) -> bool:
        # The runtime that started this process stops being trusted when it shuts down.
        return not self._seconds_left() or not endpoints.is_trusted(self._address.endpoint)

    def wait(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        asked = error.retry_after if isinstance(error, _Retryable) else 0.0
        return min(asked + _backoff(state), self._seconds_left())

    def attempt(self) -> None:
        key = self._key()
        reply = self._send(key)
        if 200 <= reply.status < 300:
            return
        message = self._address.redact(f"{self._url} answered {reply.status}: {_message(reply)}")
        if reply.status == 403 and self._address.on_sagemaker and not self._signed_again:
            self._signed_again = True
            tokens.expire(self._address.region, key)
        elif not is_transient(reply.status):
            raise FeedbackError(message[:2000], reply.status)
        error = _Retryable(message[:2000], reply.status)
        with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            error.retry_after = urllib3.Retry().get_retry_after(reply) or 0.0
        raise error

    def _key(self) -> str:
        if not self._address.on_sagemaker:
            return self._address.wire_id
        try:
            return tokens.get(self._address.region)
        except RftError:
            raise
        except Exception as error:
            # Credential services throttle too, and botocore's errors have many roots.
            raise _Retryable(f"AWS credentials could not be loaded: {error}") from error

    def _send(self, key: str) -> urllib3.BaseHTTPResponse:
        headers = {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {key}",
            "X-Amzn-SageMaker-Job-Arn": self._address.job_arn,
        }
        timeout = min(max(self._seconds_left(), 1.0), _ATTEMPT_SECONDS)
        try:
            return connections(self._address.endpoint).urlopen(
                "POST",
                self._url,
                body=self._body,
                headers=headers,
                timeout=timeout,
                retries=False,
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise _Retryable(f"{self._url} did not answer: {error}") from error


def _message(reply: urllib3.BaseHTTPResponse) -> str:
    text = reply.data.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(text)["Message"])
    return text


@functools.lru_cache(maxsize=32)
def connections(endpoint: str) -> urllib3.PoolManager:
    """The pool for an endpoint, with the environment's proxy and certificates."""
    ca_certs = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE") or None
    proxy = _proxy_for(endpoint)
    if proxy is None:
        return urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS, ca_certs=ca_certs)
    from urllib.parse import unquote

    user = urllib3.util.parse_url(proxy).auth
    login = urllib3.make_headers(proxy_basic_auth=unquote(user)) if user else None
    return urllib3.ProxyManager(
        proxy, proxy_headers=login, maxsize=_KEPT_CONNECTIONS, ca_certs=ca_certs
    )


def _proxy_for(endpoint: str) -> str | None:
    if endpoints.is_loopback(endpoint):
        return None
    from urllib.request import getproxies, proxy_bypass

    url = urllib3.util.parse_url(endpoint)
    proxy = None if proxy_bypass(url.netloc or "") else getproxies().get(url.scheme or "")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=connections.cache_clear)
