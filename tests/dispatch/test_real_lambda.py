"""Handlers under AWS's real Lambda runtime client."""

import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from rftkit import lambda_handler, rft_handler
from rftkit.dispatch.aws import connect
from rftkit.dispatch.http import _session
from rftkit.errors import UsageError
from rftkit.runtime.http.listening import bind
from tests.dispatch.real_lambda import real_lambda
from tests.support.dispatch import AGENTS, rigged
from tests.support.fake_aws import LAMBDA_ARN
from tests.support.hosts import container

SHAPES = ["coroutine", "generator", "async_generator", "in_a_task", "in_a_thread"]


@asynccontextmanager
async def on_lambda(folder, handler, **variables):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    trusted = {"RFT_ALLOWED_ENDPOINTS": f"http://127.0.0.1:{port}"}
    with real_lambda(f"on_lambda.{handler}", AGENTS, **trusted, **variables):
        async with rigged(folder, target=LAMBDA_ARN, runtime={"port": port}) as rig:
            yield rig


@pytest.mark.parametrize(
    ("handler", "shape"),
    [("plain", "plain"), ("with_context", "plain"), *(("adapted", shape) for shape in SHAPES)],
)
async def test_each_shape_earns_its_reward_again_and_again(tmp_path, handler, shape):
    async with on_lambda(tmp_path, handler, SHAPE=shape) as rig:
        ended = [await rig.run(worth=worth) for worth in (0.25, 0.5)]
    assert [(each.rollout.rewards, len(each.turns)) for each in ended] == [([0.25], 1), ([0.5], 1)]


@pytest.mark.parametrize("handler", SHAPES[:3])
async def test_one_that_lambda_cannot_run_is_told_the_line_to_add(tmp_path, handler):
    async with on_lambda(tmp_path, handler) as rig:
        failure = (await rig.run(worth=1)).outcome
    assert "Runtime.MarshalError" in failure.error
    assert "`handler = rftkit.lambda_handler(your_function)`" in failure.error


def test_a_context_that_is_passed_by_name_still_arrives():
    context = SimpleNamespace(aws_request_id="1")
    assert rft_handler(lambda event, *, context: context)({}, context=context) is context


def test_the_adapter_wants_a_decorated_function():
    with pytest.raises(UsageError, match="decorated with @rft_handler"):
        lambda_handler(print)


async def test_the_row_arrives_through_a_forwarder(tmp_path):
    with container("on_lambda.py:coroutine", AGENTS) as agent:
        async with on_lambda(
            tmp_path, "forwarder", AGENT_URL=f"{agent.address}/invocations"
        ) as rig:
            assert (await rig.run(worth=0.75)).rollout.rewards == [0.75]


async def test_silent_connections_are_probed_before_a_nat_drops_them():
    def idle_seconds(connection):
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)

    client = connect("lambda", region="us-west-2", read_timeout=1, attempts=1)
    options = client._endpoint.http_session._socket_options
    assert (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60) in options
    with (
        bind("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert idle_seconds(accepted) == 60
    async with _session() as session:
        with session.connector._socket_factory((socket.AF_INET, socket.SOCK_STREAM, 0)) as ours:
            assert idle_seconds(ours) == 60
