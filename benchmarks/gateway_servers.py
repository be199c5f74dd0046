"""Starts each gateway under test, and the model server behind them."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

HERE = Path(__file__).resolve().parent
PEERS = HERE.parent / ".venv" / "peers" / "gateways"
# The last three are optional for the peers, which are faster with them.
PEER_PACKAGES = "agentlightning==1.0.2 rllm-model-gateway==0.1.0 uvloop httptools sniffio".split()  # noqa: SIM905


@dataclass
class Server:
    name: str
    process: psutil.Popen
    chat_url: Callable[[str], str]


def install_peers() -> None:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, PEERS], check=True)
    subprocess.run([*uv, "pip", "install", "-p", PEERS, *PEER_PACKAGES], check=True)


@asynccontextmanager
async def upstream(folder: Path) -> AsyncIterator[Server]:
    port, url = _free_port()
    command = [sys.executable, HERE / "gateway_upstream.py", port]
    async with _process(command, folder, f"{url}/health") as process:
        yield Server("direct", process, lambda rollout: f"{url}/v1/chat/completions")


@asynccontextmanager
async def rftkit(folder: Path, upstream_url: str, rollouts: list[str]) -> AsyncIterator[Server]:
    port, url = _free_port()
    command = [sys.executable, "-m", "rftkit", "serve", "--open", "--upstream", upstream_url]
    command += ["--run-dir", folder / "run", "--port", port]
    async with _process(command, folder, f"{url}/health") as process:
        yield Server("rftkit", process, lambda id_: f"{url}/rollout/{id_}/v1/chat/completions")


@asynccontextmanager
async def rllm(folder: Path, upstream_url: str, rollouts: list[str]) -> AsyncIterator[Server]:
    port, url = _free_port()
    command = [PEERS / "bin/rllm-model-gateway", "--host", "127.0.0.1", "--port", port]
    command += ["--worker", upstream_url, "--db-path", folder / "rllm.db"]
    async with _process(command, folder, f"{url}/health") as process:
        name = "rllm-model-gateway"
        yield Server(name, process, lambda id_: f"{url}/sessions/{id_}/v1/chat/completions")


@asynccontextmanager
async def lightning(folder: Path, upstream_url: str, rollouts: list[str]) -> AsyncIterator[Server]:
    port, url = _free_port()
    command = [PEERS / "bin/agl-server", "host=127.0.0.1", f"port={port}"]
    command += ["default_proxy.model_name=m", f"hydra.run.dir={folder / 'hydra'}"]
    async with _process(command, folder, f"{url}/healthz") as process:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            for route, records in (
                ("/api/models", [{"model": "m", "endpoint": upstream_url}]),
                ("/api/rollouts", [{"input": {}, "rollout_id": id_} for id_ in rollouts]),
            ):
                async with session.post(route, json=records) as response:
                    await response.read()
        path = "attempt/0/mode/train/openai/v1/chat/completions"
        yield Server("Agent Lightning", process, lambda id_: f"{url}/proxy/rollout/{id_}/{path}")


def _free_port() -> tuple[int, str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return port, f"http://127.0.0.1:{port}"


@asynccontextmanager
async def _process(command: list, folder: Path, health_url: str) -> AsyncIterator[psutil.Popen]:
    log = folder / "server.log"
    folder.mkdir(parents=True)
    with log.open("wb") as output:
        process = psutil.Popen([*map(str, command)], cwd=folder, stdout=output, stderr=output)
    try:
        async with aiohttp.ClientSession() as session, asyncio.timeout(120):
            while not await _is_up(session, health_url):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                await asyncio.sleep(0.2)
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


async def _is_up(session: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with session.get(url) as response:
            return response.ok
    except aiohttp.ClientError:
        return False
