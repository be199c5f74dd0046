"""Stands in for production: customers write to the agent, and their thumbs arrive later.

RFT_CAPTURE=captured python traffic.py thumbs.csv [COUNT]
"""

import asyncio
import csv
import json
import sys
from pathlib import Path

from agent import support

HERE = Path(__file__).parent


async def main(thumbs, count="240"):
    customers = map(json.loads, (HERE / "train.jsonl").read_text().splitlines()[: int(count)])
    with Path(thumbs).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "reward"])
        for each in customers:
            result = await support({"prompt": each["prompt"], "instance": {"order": each["order"]}})
            # The scripted customer is pleased if the right thing happened to the order.
            table.writerow([result["id"], int(result["changes"] == each["expected"])])


asyncio.run(main(*sys.argv[1:]))
