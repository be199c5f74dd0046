"""Who is answered, what bad input gets, and the dashboard beside a trainer."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from rftkit.records import RolloutRecord, Slot, Status, Step, Task
from rftkit.store import Store
from rftkit.ui.launch import listen, on_demand
from rftkit.ui.server import Dashboard
from tests.ui.support import COMMAND, ask, dashboard, environment, get

# The real command, with a wait in place of the minutes of training.
TRAINER = """
import asyncio, rftkit.cli, rftkit.training, rftkit.ui.launch

async def train(config, run_dir):
    print("training", flush=True)
    await asyncio.Event().wait()

rftkit.training.train = train
rftkit.ui.launch.SLOW_START_SECONDS = 0
rftkit.cli.main()
"""


def test_on_loopback_it_answers_only_to_local_names_and_only_reads(url):
    assert get(f"{url}/api/runs", Host="localhost:9999").status == 200
    for path in ("/", "/api/runs"):
        for headers in ({"Host": "other.test"}, {"Host": "["}, {"Origin": "http://other.test"}):
            assert get(url + path, **headers).status == 421
    assert "default-src 'none'" in get(url).headers["Content-Security-Policy"]
    for path in ("/%2e%2e/server.py", "/api/overview?run=../tiny"):
        assert get(url + path).status == 404


@pytest.mark.skipif(os.getuid() != 0, reason="Only root can connect as another user.")
def test_another_user_of_the_machine_needs_the_token(made):
    def status_for_nobody(url, **headers):
        os.seteuid(65534)
        try:
            theirs = socket.socket()
        finally:
            os.seteuid(0)
        with closing(HTTPConnection(url.removeprefix("http://"))) as client:
            theirs.connect((client.host, client.port))
            client.sock = theirs
            client.request("GET", "/api/runs", headers=headers)
            return client.getresponse().status

    with dashboard(made.folder) as url:
        assert (status_for_nobody(url), get(f"{url}/api/runs").status) == (401, 200)
    with dashboard(made.folder, token="secret") as url:
        assert status_for_nobody(url, Authorization="Bearer secret") == 200


def test_beyond_loopback_it_needs_the_token_and_a_known_name(made):
    with dashboard(made.folder, "--allow-host", "Trainer.test", token="secret") as url:
        runs, token = f"{url}/api/runs", {"Authorization": "Bearer secret"}
        assert get(runs).status == get(runs, Authorization="Bearer other").status == 403
        for host, status in (("trainer.test:80", 200), ("192.0.2.1", 200), ("other.test", 421)):
            assert get(runs, Host=host, **token).status == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--allow-host", "trainer.test"], "Set RFT_ADMIN_TOKEN"),
        (["--host", "0.0.0.0"], "Set RFT_ADMIN_TOKEN"),
        (["tiny/checkpoints"], "holds no run"),
    ],
)
def test_a_mistake_gets_one_message(made, arguments, message):
    options = {"cwd": made.folder, "env": environment(), "capture_output": True, "text": True}
    done = subprocess.run([*COMMAND, *arguments], check=False, timeout=60, **options)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("step?step=x", 400, "step: Input should be a valid integer"),
        (f"step?step={2**64}", 400, "step: Input should be less than"),
        ("rollouts?min=nan", 400, "min: Input should be a finite number"),
        ("rollouts?order=seq", 400, "order: Input should be 'newest'"),
        ("step?step=99", 404, "has no step 99"),
        ("cards?ids=x", 400, "ids: Invalid JSON"),
        ("group?group=99", 404, "has no group 99"),
        ("turn?id=x&turn=1", 404, "has no rollout x"),
        ("task?number=99", 404, "has no validation task 99"),
    ],
)
def test_a_bad_address_is_explained(url, address, status, message):
    reply = get(f"{url}/api/{address}&run=tiny")
    assert reply.status == status
    assert message in json.loads(reply.data)["error"]


async def test_odd_runs_and_values_spoil_nothing_else(tmp_path):
    with Store.open(tmp_path / "odd") as store:
        await store.set_run(status="collecting")
        await store.add_tasks([Task("t", {"prompt": "half \ud83d", "big": 2**80})])
        await store.add_step(Step(1, 1, None, 1, 0, {}, metrics={"loss": float("nan")}), {})
        for id_, slot in (("open", Slot("t", "train", 2, 0, 0)), ("served", None)):
            rollout = RolloutRecord(id_, slot, 0, Status.PENDING, None, None, False, 0, None)
            await store.recorder().add_rollout(rollout, None)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "store.db").write_text("not a database" * 100)

    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        async def page(name, **query):
            return await asyncio.to_thread(ask, url, name, run="odd", **query)

        async with Dashboard([tmp_path]).serving(listener):
            assert [run["status"] for run in (await page("runs"))["runs"]] == [
                "unreadable",
                "killed",
            ]
            assert (await page("overview"))["steps"][0]["metrics"] == {"loss": None}
            (group,) = (await page("step", step=2))["groups"]
            assert group["task"] == {"prompt": "half \\ud83d", "big": str(2**80)}
            assert group["outcome"] is None
            assert group["rollouts"][0]["failure"]["cause"] == "interrupted"
            assert (await page("rollout", id="served"))["conversation"] == []
            assert (await page("validation"))["tasks"] == []


def trainer(folder, run_dir, *arguments):
    (folder / "rft.toml").write_text('model = "m"\ntasks.train = "tasks.jsonl"\n')
    command = [sys.executable, "-c", TRAINER, "train", folder, "--run-dir", run_dir, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen(command, text=True, env=environment(), **pipes)


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_slow_start_has_a_dashboard_when_asked_and_never_leaves_it_behind(tmp_path, made, ending):
    with trainer(tmp_path, made.folder / "tiny", "--ui-port", "0") as process:
        try:
            url = process.stderr.readline().removeprefix("Dashboard: ").strip()
            assert (process.stdout.readline(), process.children()) == ("training\n", [])
            assert [run["name"] for run in ask(url, "runs")["runs"]] == ["tiny"]
            assert len(process.children()) == 2  # the dashboard and its watchdog
        finally:
            getattr(process, ending)()
        # The dashboard shares these pipes, so they close only once it has gone too.
        assert "Traceback" not in process.communicate(timeout=60)[1]


def test_the_dashboard_can_be_turned_off(tmp_path):
    with trainer(tmp_path, tmp_path, "--no-ui") as process:
        process.stdout.readline()
        sockets = process.net_connections()
        process.kill()
        assert (sockets, process.stderr.read()) == ([], "")


async def test_a_port_in_use_does_not_stop_training(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with on_demand(tmp_path, taken.getsockname()[1]):
            assert "Training goes on without a dashboard" in capsys.readouterr().err
