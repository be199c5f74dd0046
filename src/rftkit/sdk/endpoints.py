"""The allowlist of runtime endpoints that a payload may name.

Whoever can call the agent writes the payload. Obeying any endpoint in it would let them read the
agent's prompts and choose its tool calls.
"""

import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from rftkit.errors import UsageError

MANAGED_BY = "RFTKIT_MANAGED_BY"

_SAGEMAKER = re.compile(
    r"https://job-runtime(\.[a-z0-9-]+)?\.sagemaker(-fips)?\.[a-z0-9-]+\.api\.aws"
)
# Narrower than a URL on purpose: with no user, query, escape or backslash, every HTTP client
# reads the same host from it as we do.
_ENDPOINT = re.compile(
    r"(?P<scheme>https?)://(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>\d{1,5}))?"
    r"(?P<path>(/[\w~-][\w.~-]*)*)/*",
    re.ASCII | re.IGNORECASE,
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}

_managers: list[str] = []
_loopback_allowed = False


@contextmanager
def managed_by(endpoint: str) -> Iterator[None]:
    """Mark this process as started by the runtime at `endpoint`, until the block ends."""
    _managers.append(endpoint)
    try:
        yield
    finally:
        _managers.remove(endpoint)


def is_managed() -> bool:
    """Whether this process is an rftkit trainer or was started by one, and so serves no users."""
    return bool(_managers or os.environ.get(MANAGED_BY))


def allow_loopback() -> None:
    """Trust every loopback endpoint. For a worker that only this machine can reach."""
    global _loopback_allowed
    _loopback_allowed = True


def is_sagemaker(endpoint: str) -> bool:
    return _SAGEMAKER.fullmatch(endpoint) is not None


def is_web_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def is_loopback(endpoint: str) -> bool:
    match = _ENDPOINT.fullmatch(endpoint)
    return is_loopback_host(match["host"].strip("[]") if match else "")


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_trusted(endpoint: str) -> bool:
    """Whether to obey `endpoint`, which must be spelled as `require_trusted` returns it."""
    named = (
        *_managers,
        os.environ.get(MANAGED_BY, ""),
        os.environ.get("RFT_RUNTIME_ENDPOINT", ""),
        *os.environ.get("RFT_ALLOWED_ENDPOINTS", "").replace(",", " ").split(),
    )
    return (
        is_sagemaker(endpoint)
        or any(normalised(name) == endpoint for name in named if name)
        or (_loopback_allowed and is_loopback(endpoint))
    )


def require_trusted(endpoint: object) -> str:
    """`endpoint` in its normalised form. Raises `UsageError` unless it is trusted."""
    spelled = normalised(endpoint) if isinstance(endpoint, str) else None
    if spelled is None:
        raise UsageError(
            f"Refusing the endpoint {endpoint!r:.200}. An endpoint, in a payload, "
            "RFT_RUNTIME_ENDPOINT or RFT_ALLOWED_ENDPOINTS, has the form "
            "http(s)://host[:port][/path], with no user name or query."
        )
    if not is_trusted(spelled):
        raise UsageError(
            f"Refusing the endpoint {spelled:.200}, which this agent does not trust. If it is "
            "your training runtime, add it to RFT_ALLOWED_ENDPOINTS (comma-separated) in the "
            "agent's environment."
        )
    return spelled


def normalised(endpoint: str) -> str | None:
    """One spelling for each endpoint, or None for a URL that is not a plain one."""
    match = _ENDPOINT.fullmatch(endpoint.strip()) if len(endpoint) <= 2048 else None
    if match is None or int(match["port"] or 0) > 65535:
        return None
    scheme = match["scheme"].lower()
    port = "" if match["port"] in (None, _DEFAULT_PORTS[scheme]) else f":{match['port']}"
    return f"{scheme}://{match['host'].lower()}{port}{match['path']}"
