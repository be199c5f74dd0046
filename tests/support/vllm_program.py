"""Takes vLLM's command line, and like vLLM starts an engine process. Neither heeds SIGTERM.

It passes requests on to the server at STAND_IN, so that it need not load a model itself.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.support.fake_vllm import ThreadedServer


class Program(ThreadedServer):
    def routes(self):
        routes = [web.route("*", "/v1/{route}", self._pass_on)]
        if os.environ.get("VLLM_SERVER_DEV_MODE") == "1" and "--sleepless" not in sys.argv:
            routes.append(web.post("/{route:sleep|wake_up}", self._control))
        return routes

    async def _pass_on(self, request):
        if request.headers.get("Authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
            raise web.HTTPUnauthorized
        url = os.environ["STAND_IN"] + request.path
        async with aiohttp.request(request.method, url, data=await request.read()) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    async def _control(self, request):
        with Path(sys.argv[1]).with_suffix(".calls").open("a") as calls:
            print(request.path_qs, file=calls)
        return web.Response(text="Success")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL if "--polite" in sys.argv else signal.SIG_IGN)
    deaf = "import signal; signal.signal(15, signal.SIG_IGN); signal.pause()"
    engine = subprocess.Popen([sys.executable, "-c", deaf])
    variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
    started = {"pids": [os.getpid(), engine.pid], "words": sys.argv[1:], "variables": variables}
    Path(sys.argv[1]).write_text(json.dumps(started))
    if "--crash" in sys.argv:
        sys.exit("RuntimeError: Failed to infer device type")
    server = Program()
    server.port = 0 if "--hang" in sys.argv else int(sys.argv[sys.argv.index("--port") + 1])
    with server:
        threading.Event().wait()
