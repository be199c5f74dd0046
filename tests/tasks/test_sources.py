"""Parquet, S3 and Hugging Face datasets, each through its real library."""

import datetime
import decimal
import gzip
import os
import subprocess
import sys

import boto3
import moto
import pyarrow
import pyarrow.parquet
import pytest

from rftkit.errors import UsageError
from rftkit.tasks import read_rows


def test_parquet_cells_become_json(tmp_path):
    prompt = [{"role": "user", "content": "2+2?"}]
    row = {
        "prompt": prompt,
        "reward_model": {"ground_truth": "4"},
        "when": datetime.datetime(2024, 1, 31, 12),
        "price": decimal.Decimal("1.50"),
        "gap": float("nan"),
        "blob": b"\xff\x00",
    }
    table = pyarrow.Table.from_pylist([row, {**row, "prompt": None}])
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    found = read_rows("t.parquet", root=tmp_path)
    plain = {"when": "2024-01-31T12:00:00", "price": "1.50", "gap": None, "blob": "/wA="}
    assert found.rows == [row | plain]
    assert "base64" in found.warnings[0] and "row 2: skipped" in found.warnings[1]


@moto.mock_aws
def test_s3_objects():
    s3 = boto3.client("s3", region_name="us-east-1")
    s3.create_bucket(Bucket="data")
    s3.put_object(Bucket="data", Key="my tasks/t.csv.gz", Body=gzip.compress(b"prompt;n\na;007\n"))
    assert read_rows("s3://data/my tasks/t.csv.gz").rows == [{"prompt": "a", "n": "007"}]
    with pytest.raises(UsageError, match=r"s3://data/none\.csv.*NoSuchKey"):
        read_rows("s3://data/none.csv")
    with pytest.raises(UsageError, match="not a file"):
        read_rows("s3://data/my tasks/")


def test_datasets_by_name(tmp_path):
    # `datasets` looks for a name among the folders here before it asks the Hub.
    repository = tmp_path / "owner" / "sums"
    repository.mkdir(parents=True)
    for split in ("train", "validation", "test"):
        (repository / f"{split}.jsonl").write_text(f'{{"question": "from {split}"}}\n')
    code = """
from rftkit.tasks import read_rows
for source, split in [("", "train"), ("", "validation"), ("?split=test", "validation")]:
    read = read_rows("hf://owner/sums" + source, split=split, prompt_column="question")
    print(read.rows[0]["prompt"])
read_rows("hf://owner/sums?split=dev")
"""
    offline = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | offline,
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["from train", "from validation", "from test"], done.stderr
    assert "UsageError: Could not load hf://owner/sums?split=dev" in done.stderr


def test_a_misspelt_dataset_option_shows_the_form():
    with pytest.raises(UsageError, match="config=main&split=test"):
        read_rows("hf://owner/sums?subset=main")
