"""Lists the files under a folder or an S3 prefix."""

from collections.abc import Callable, Iterator
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.store.database import FILE_NAME


def files_in(source: str, root: Path, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """The source itself, or the wanted files and the runs under it, in the order of their names."""
    if source.startswith("s3://"):
        yield from [source] if is_wanted(source) else _objects(source, is_wanted)
    elif (folder := root / Path(source).expanduser()).is_dir() and not is_run(folder):
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
        for path in paths:
            is_folder = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
            if is_folder or is_wanted(path.name):
                yield from files_in(str(Path(source, path.name)), root, is_wanted)
    else:
        yield source


def is_run(path: Path) -> bool:
    return path.is_dir() and (path / FILE_NAME).is_file()


def _objects(prefix: str, is_wanted: Callable[[str], bool]) -> list[str]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = prefix.removeprefix("s3://").partition("/")
    folder = key and key.rstrip("/") + "/"
    try:
        pages = boto3.Session().client("s3").get_paginator("list_objects_v2")
        listed = pages.paginate(Bucket=bucket, Prefix=key)
        keys = [each["Key"] for page in listed for each in page.get("Contents", ())]
    except (BotoCoreError, ClientError) as error:
        raise UsageError(
            f"Cannot list {prefix}: {str(error).rstrip('.')}. Check the address, and that your "
            "AWS credentials allow s3:ListBucket on it."
        ) from None
    wanted = (k for k in keys if (k.startswith(folder) and is_wanted(k)) or k == key != folder)
    return [f"s3://{bucket}/{each}" for each in wanted]
