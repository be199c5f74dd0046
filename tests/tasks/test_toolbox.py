"""The connection to a real MCP server, over stdio and over HTTP."""

import asyncio
import socket
import sys
from pathlib import Path

import pytest
from mcp import types
from pydantic import ValidationError

from rftkit.errors import UsageError
from rftkit.tasks import TaskSettings
from rftkit.tasks.agents.toolbox import Toolbox, ToolResult
from tests.support.dispatch import is_gone
from tests.support.parcels import http_server, over_http, over_stdio  # noqa: F401


def toolbox(table, **changes):
    return Toolbox(TaskSettings(**table | changes), Path())


async def test_only_read_only_tools_are_offered_or_called(over_http):  # noqa: F811
    async with toolbox(over_http.table) as box:
        refused = [await box.call(name, {"parcel": "P1"}) for name in ("destroy", "unmarked", "x")]
        found = await asyncio.gather(*(box.call("find_parcel", {"order": n}) for n in range(8)))

    assert (list(box.tools), box.withheld) == (
        ["find_parcel", "track"],
        ["destroy", "waybill", "unmarked"],
    )
    assert box.tools["track"]["function"]["parameters"]["required"] == ["parcel"]
    assert all(each.failed and "there is no tool" in each.text for each in refused)
    assert found == [ToolResult(f"P{n}") for n in range(8)]
    assert set(over_http.calls) == {"find_parcel"}


async def test_the_callers_mistakes_are_results_and_a_long_one_is_cut(over_http):  # noqa: F811
    async with toolbox(over_http.table) as box:
        for arguments in ({"parcel": "lost"}, {}, ["P1"], None, {"parcel": "\ud800"}):
            result = await box.call("track", arguments)
            assert result.failed and result.text.startswith("Error")
        long = await box.call("track", {"parcel": "P" * 20_000})

    assert len(long.text) < 8_100 and long.text.endswith("more characters left out]")


async def test_the_trainers_keys_are_hidden_in_a_result(over_http, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI/K7MDENG")
    monkeypatch.setenv("DEPOT", "Leeds, Yorkshire")
    async with toolbox(over_http.table) as box:
        result = await box.call("track", {"parcel": "P wJalrXUtnFEMI/K7MDENG Leeds, Yorkshire"})

    assert result.text == "At depot D [hidden] Leeds, Yorkshire."


async def test_a_results_data_and_links_are_kept(over_http):  # noqa: F811
    async with toolbox(over_http.table, mcp_tools=["waybill"]) as box:
        result = await box.call("waybill", {})
    assert result == ToolResult('Found.\n[label](file:///labels/P1.pdf)\n{"kg": 2}')


async def test_the_servers_own_error_is_an_outage_and_a_refusal_is_a_result(over_http):  # noqa: F811
    async with toolbox(over_http.table) as box:
        with pytest.raises(ConnectionError, match=r"failed to run track.*database is locked"):
            await box.call("track", {"parcel": "internal"})
        assert (await box.call("track", {"parcel": "invalid"})).failed


async def test_an_http_error_is_an_outage(over_http):  # noqa: F811
    async with toolbox(over_http.table) as box:
        (busy := over_http.log.with_suffix(".busy")).touch()
        try:
            with pytest.raises(ConnectionError, match="HTTP 503"):
                await box.call("track", {"parcel": "P1"})
        finally:
            busy.unlink()
        assert not (await box.call("track", {"parcel": "P1"})).failed


async def test_a_listed_tool_runs_and_a_server_that_dies_is_started_again(tmp_path):
    async with toolbox(over_stdio(tmp_path).table, mcp_tools=["unmarked", "track"]) as box:
        first = await box.call("unmarked", {})
        with pytest.raises(ConnectionError, match="failed to run track"):
            await box.call("track", {"parcel": "crash"})
        second = await box.call("unmarked", {})

    assert list(box.tools) == ["unmarked", "track"]
    assert first != second and is_gone(int(second.text))


async def test_a_server_that_cannot_be_used_is_explained(over_http, monkeypatch):  # noqa: F811
    monkeypatch.setenv("WRONG_KEY", "wrong")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        silent = f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}/mcp"
        for table, message in [
            (over_http.table | {"mcp_tools": ["trak"]}, "no tool 'trak'. Its tools are: find_"),
            (over_http.table | {"mcp_key_env": "UNSET_KEY"}, "Set UNSET_KEY"),
            (over_http.table | {"mcp_key_env": "WRONG_KEY"}, "HTTP 401.*mcp_key_env"),
            ({"mcp": silent}, r"me:\[hidden\]@.*Check its URL"),
            ({"mcp": "no-such-server --stdio"}, "No such file.*over stdio"),
            ({"mcp": [sys.executable, "-Sc", "import absent"]}, "(?s)error ended.*'absent'"),
        ]:
            with pytest.raises(UsageError, match=message):
                await toolbox(table).__aenter__()


@pytest.mark.parametrize(
    ("count", "read_only", "message"),
    [(0, True, "has no tools"), (2, None, "marked read-only: t0, t1"), (129, True, "at most 128")],
)
def test_too_few_or_too_many_tools_are_refused(count, read_only, message):
    hints = types.ToolAnnotations(read_only_hint=read_only)
    tools = [types.Tool(name=f"t{n}", input_schema={}, annotations=hints) for n in range(count)]
    with pytest.raises(UsageError, match=message):
        toolbox({"mcp": "server"})._permit(tools)


def test_a_command_is_split_but_not_expanded():
    assert TaskSettings(mcp="run 'my server' $HOME;*").mcp_command == [
        "run",
        "my server",
        "$HOME;*",
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"mcp": "ws://127.0.0.1/mcp"}, r"http\(s\) URL"),
        ({"mcp": []}, "the command that starts"),
        ({"mcp": "run 'server"}, "closing quotation"),
        ({"mcp": "server", "mcp_key_env": "KEY"}, "is a URL"),
        ({"train": "a.csv", "mcp_tools": ["track"]}, "needs `mcp`"),
    ],
)
def test_settings_that_cannot_work_are_refused(table, message):
    with pytest.raises(ValidationError, match=message):
        TaskSettings(**table)
