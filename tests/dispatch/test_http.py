import asyncio
import socket
import struct
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from rftkit.dispatch import Accepted, Replied, http
from rftkit.errors import UsageError
from rftkit.records import Cause, Failure
from tests.support.dispatch import AGENTS, cancel, rigged, start
from tests.support.hosts import container, worker
from tests.support.runtime import until


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr(http, "CHECK_INTERVAL", 0.05)


class Host:
    """Somebody else's server. It answers with `reply`, and keeps the requests."""

    def __init__(self):
        self.reply = lambda: web.json_response({"reward": 1})
        self.health = 200
        self.checks = 0
        self.requests = []

    async def handle(self, request):
        if request.method == "GET":
            self.checks += 1
            return web.Response(status=self.health if request.path.endswith("/health") else 404)
        self.requests.append((request, await request.json()))
        return self.reply()

    async def checked_again(self):
        checks = self.checks
        await until(lambda: self.checks > checks + 1)


@asynccontextmanager
async def hosted(port=0):
    host = Host()
    runner = web.ServerRunner(web.Server(host.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    host.port = runner.addresses[0][1]
    host.url = f"http://127.0.0.1:{host.port}"
    try:
        yield host
    finally:
        await runner.cleanup()


async def test_rollouts_are_shared_and_skip_a_worker_while_it_is_unhealthy(tmp_path):
    async with hosted() as one, hosted() as two, rigged(tmp_path, target=[one.url, two.url]) as rig:

        async def shares():
            one.requests.clear(), two.requests.clear()
            for _ in range(4):
                assert (await rig.run()).outcome == Replied([1.0])
            return len(one.requests), len(two.requests)

        assert await shares() == (2, 2)
        one.health = 503
        await one.checked_again()
        assert await shares() == (0, 4)
        one.health = 200
        await one.checked_again()
        assert await shares() == (2, 2)


async def test_a_rollout_that_a_dead_worker_never_saw_goes_to_another(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "CHECK_INTERVAL", 600)
    async with hosted() as survivor:
        with worker("scripted.py:handler", AGENTS) as doomed:
            async with rigged(tmp_path, target=[doomed.address, survivor.url]) as rig:
                in_flight = await rig.begin(hang=True)
                doomed.kill()

                assert (await in_flight).outcome.cause is Cause.WORKER_DIED
                assert survivor.requests == []
                await until(lambda: doomed.poll() is not None)
                for _ in range(3):
                    assert (await rig.run()).outcome == Replied([1.0])


async def test_a_rollout_waits_for_a_worker_that_is_restarting(tmp_path):
    async with hosted() as host, rigged(tmp_path, target=host.url) as rig:
        host.health = 503
        await host.checked_again()
        waiting = asyncio.create_task(rig.run())
        await host.checked_again()
        assert not waiting.done()

        host.health = 200
        assert (await waiting).outcome == Replied([1.0])


async def test_a_lasting_outage_is_named_before_the_deadline(tmp_path):
    async with hosted() as host, rigged(tmp_path, target=host.url, timeout=0.2) as rig:
        host.health = 503
        await host.checked_again()

        assert (await rig.run()).outcome == Failure(
            Cause.DISPATCH_ERROR, f"No worker is healthy ({host.url}: /health answered 503)."
        )


async def test_a_host_that_accepts_and_vanishes_is_left_to_the_deadline(tmp_path):
    async with hosted() as host, rigged(tmp_path, target=host.url) as rig:
        host.reply = lambda: web.Response(status=202)
        lost = asyncio.create_task(rig.run())
        await until(lambda: host.requests)
        await host.checked_again()
        assert not lost.done()
        await cancel(lost)

        assert len(host.requests) == 1


async def test_nothing_listening_is_one_clear_error_without_the_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(UsageError, match=r"connection refused.*rftkit worker") as raised:
            await start(target=f"http://me:hunter2@{address}/?key=hunter2")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("path", ["/team/bot", "/team/bot/", "/team/bot/rollout"])
async def test_a_url_keeps_its_prefix_query_and_password(tmp_path, path):
    async with hosted() as host:
        async with rigged(tmp_path, target=f"http://a:b@127.0.0.1:{host.port}{path}?v=2") as rig:
            await rig.run()
        request, _ = host.requests[0]

    assert request.path_qs == "/team/bot/rollout?v=2"
    assert request.headers["Authorization"] == "Basic YTpi"


def events(text):
    return lambda: web.Response(text=text, content_type="text/event-stream")


@pytest.mark.parametrize(
    ("reply", "cause", "message"),
    [
        (lambda: web.json_response({"detail": "boom"}, status=500), Cause.AGENT_ERROR, "boom"),
        (lambda: web.Response(text="<h1>" * 9999, status=502), Cause.DISPATCH_ERROR, "502: <h"),
        (lambda: web.Response(status=307, headers={"Location": "/"}), Cause.DISPATCH_ERROR, "307:"),
        (lambda: web.Response(text='{"reward": NaN}'), Cause.INVALID_REWARD, "NaN"),
        (lambda: web.Response(body=bytes(65 * 2**20)), Cause.DISPATCH_ERROR, "over 64 MiB"),
        (events('data: {"error": "boom", "error_type": "Odd"}'), Cause.AGENT_ERROR, "Odd: boom"),
    ],
)
async def test_a_bad_reply_is_a_failure_with_its_cause(tmp_path, reply, cause, message):
    async with hosted() as host, rigged(tmp_path, target=host.url) as rig:
        host.reply = reply
        failure = (await rig.run()).outcome

    assert failure.cause is cause
    assert message in failure.error
    assert len(failure.error) < 2100


@pytest.mark.parametrize("reset", [False, True])
async def test_a_closed_connection_and_a_reset_one_read_alike(tmp_path, reset):
    def hang_up():
        transport = host.requests[-1][0].transport
        linger = struct.pack("ii", reset, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.abort()
        return web.Response()

    async with hosted() as host, rigged(tmp_path, target=host.url) as rig:
        host.reply = hang_up
        failure = (await rig.run()).outcome

    assert failure == Failure(Cause.DISPATCH_ERROR, f"Lost {host.url}: it closed the connection")


async def test_an_agentcore_app_is_found_by_its_ping(tmp_path):
    with container("scripted.py:background", AGENTS) as app:
        async with rigged(tmp_path, target=app.address) as rig:
            ended = await rig.run(reward=0.5)

    assert (ended.outcome, ended.rollout.rewards) == (Accepted(), [0.5])
