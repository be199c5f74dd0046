"""The one place where S3 is opened: for capture, for sources and for a run's mirror."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rftkit.errors import UsageError

SCHEME = "s3://"


def open_client(**config: object) -> Any:
    """A client with these of botocore's settings, and with a session that is its own.

    The default session is not safe to share with the agent's threads.
    """
    try:
        import botocore.config
        import botocore.session
    except ModuleNotFoundError:
        raise UsageError("S3 needs boto3. Run: pip install 'rftkit[aws]'") from None
    # Not boto3's client, which cannot be made once Python is exiting.
    return botocore.session.Session().create_client("s3", config=botocore.config.Config(**config))


def bucket_and_key(address: str) -> tuple[str, str]:
    bucket, _, key = address.removeprefix(SCHEME).partition("/")
    return bucket, key


class S3Error(OSError):
    """S3 could not be reached, or it refused."""


@contextmanager
def translating_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise S3Error(str(error).rstrip(".")) from None
