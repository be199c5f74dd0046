"""Every place where an agent can run, on loopback.

with HOSTS["agentcore"]("agent.py:handler", folder) as table:
    ...  # `table` holds the keys of the config's [agent] table.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support.fake_aws import AGENTCORE_ARN, LAMBDA_ARN, FakeAws

HERE = Path(__file__).parent

RAY_ON_LOOPBACK = {
    # Means "one machine": Ray then neither looks for its outward address nor binds it.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Given no token, Ray writes one into the home folder.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextmanager
def listening(*command, cwd=None, env=None):
    """Run a server that prints its address first. The process has that as `address`."""
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            process.address = process.stdout.readline().strip()
            assert process.address, f"{command} ended before it listened"
            yield process
        finally:
            process.kill()


@contextmanager
def teaching(script, *arguments):
    """Run an example's teacher, whose last argument is its port, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [sys.executable, script, *arguments, str(address[1])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as teacher:
        try:
            while not _accepts(address):
                assert teacher.poll() is None, f"{script} ended before it listened"
                time.sleep(0.1)
            yield "http://{}:{}/v1".format(*address)
        finally:
            teacher.terminate()


def _accepts(address):
    with socket.socket() as link:
        return not link.connect_ex(address)


def worker(target, root, *options, python=sys.executable, env=None):
    command = (python, "-m", "rftkit", "worker", target, "--port", "0", *options)
    return listening(*command, cwd=root, env=env)


def container(target, root, *, python=sys.executable, env=None):
    return listening(python, HERE / "container.py", target, cwd=root, env=env)


@contextmanager
def aws(container_url=None):
    """Point boto3's AgentCore and Lambda clients at a stand-in."""
    with FakeAws(container_url).serving() as fake:
        names = ("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", "AWS_ENDPOINT_URL_LAMBDA")
        with mock.patch.dict(os.environ, dict.fromkeys(names, fake.url)):
            yield fake


@contextmanager
def ray_cluster():
    """Enter this before anything imports Ray, which reads its environment only then."""
    with (
        mock.patch.dict(os.environ, RAY_ON_LOOPBACK),
        listening(sys.executable, HERE / "ray_node.py") as node,
    ):
        from ray._private import ray_constants

        try:
            assert not ray_constants.ENABLE_RAY_CLUSTER
            yield node.address
        finally:
            node.communicate(timeout=120)


@contextmanager
def _in_process(target, root):
    yield {"target": target}


@contextmanager
def _processes(target, root):
    yield {"target": target, "python": sys.executable, "processes": 2}


@contextmanager
def _http(target, root):
    with worker(target, root) as process:
        yield {"target": process.address}


@contextmanager
def _agentcore(target, root):
    with container(target, root) as process, aws(process.address):
        yield {"target": AGENTCORE_ARN}


@contextmanager
def _lambda(target, root):
    with container(target, root) as process, aws(process.address):
        yield {"target": LAMBDA_ARN}


@contextmanager
def _ray(target, root):
    with ray_cluster() as address:
        yield {"target": target, "ray_address": address}


HOSTS = {
    "in-process": _in_process,
    "processes": _processes,
    "http": _http,
    "agentcore": _agentcore,
    "lambda": _lambda,
    "ray": _ray,
}
