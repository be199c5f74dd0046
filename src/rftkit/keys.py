"""API keys: reading one that can go in a header, and keeping it out of error texts."""

import os
import re

from rftkit.errors import UsageError

HIDDEN = "[hidden]"

# A password, or a long user name with none, which is how a token goes into a URL.
_PASSWORD = re.compile(r"""(://[^\s/:@"']*:|://(?=[\w-]{20,}@))(?!\d+/)[^\s"'?#]{1,256}(?=@)""")
_IN_QUERY = re.compile(
    r"([?&](?:key|code|sig|[\w-]*(?:(?:api|auth|access|secret|subscription)[_-]?key"
    r"""|token|secret|password|signature|credential))=)[^\s&#'"]+""",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"(^|_)(\w*KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS)$", re.IGNORECASE)
_SHORTEST_SECRET = 12  # A shorter value, such as "postgres", is also an ordinary word.


def read_key(variable: str) -> str:
    """The key in an environment variable, which is empty if there is none."""
    return checked_key(os.environ.get(variable, ""), variable)


def checked_key(key: str, name: str) -> str:
    """`key`, stripped and checked to fit in a header. Errors call it `name`, and never show it."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{name} must be one line of ASCII text.")
    return key


def without_key(text: str, key: str | None) -> str:
    """Hides `key` in `text`, since a server may quote the key that it refuses."""
    return text.replace(key, HIDDEN) if key else text


def without_our_keys(text: str) -> str:
    """Hides the values of those environment variables that are named as secrets are."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = without_key(text, value)
    return text


def without_url_secrets(text: str) -> str:
    """Hides the passwords in any URLs, and the keys in their queries."""
    return _IN_QUERY.sub(rf"\1{HIDDEN}", _PASSWORD.sub(rf"\1{HIDDEN}", text))
