"""Starts `mcp_server.py`, and scripts a writer that explores its tools."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.hosts import listening

SERVER = Path(__file__).with_name("mcp_server.py")
TOKEN = "the-servers-token"


class Parcels:
    """`table` has the keys of `[tasks]` that reach the server."""

    def __init__(self, log, **table):
        self.log, self.table = log, table

    @property
    def calls(self):
        return self.log.read_text().split() if self.log.exists() else []


def over_stdio(folder):
    return Parcels(folder / "calls", mcp=[sys.executable, str(SERVER), str(folder / "calls")])


@pytest.fixture(scope="module")
def http_server(tmp_path_factory):
    log = tmp_path_factory.mktemp("mcp") / "calls"
    with listening(sys.executable, SERVER, log, TOKEN) as process:
        yield Parcels(log, mcp=process.address, mcp_key_env="PARCELS_KEY")


@pytest.fixture
def over_http(http_server, monkeypatch):
    monkeypatch.setenv("PARCELS_KEY", TOKEN)
    http_server.log.unlink(missing_ok=True)
    return http_server


def writer(body, answer=lambda number, depot: depot if number % 2 else ""):
    """For `FakeLLM.always`. It tries a tool that writes, then follows an order to its depot."""
    text = body["messages"][-1]["content"]
    if not (task := re.match(r"You are preparing task (\d+)", text)):
        return None
    number = int(task[1])
    made = re.search(r"<calls>\n(.*)\n</calls>", text, re.DOTALL)[1].splitlines()
    results = [json.loads(line)["result"] for line in made]
    if "tool" not in body["response_format"]["json_schema"]["schema"]["properties"]:
        fact = results[-1].rstrip(".").split()[-1]
        wanted = "depot" if "depot" in results[-1] else "parcel"
        return json.dumps(
            {"prompt": f"Which {wanted} has order {number}?", "answer": answer(number, fact)}
        )
    steps = [
        ("destroy", {"parcel": "P1"}),
        ("find_parcel", {"order": number}),
        ("track", {"parcel": results and results[-1]}),
        ("", {}),
    ]
    tool, arguments = steps[len(results)]
    return json.dumps({"tool": tool, "arguments": json.dumps(arguments)})
