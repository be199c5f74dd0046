"""The real `rftkit` command, with the scripted model at the first argument for its backend.

The model "loads" for as long as there is a file named `loading` beside the run's folder.
"""

import asyncio
import sys
from types import SimpleNamespace

from rftkit import rft_handler
from rftkit.cli import main
from rftkit.training import run
from tests.support.training import CheckpointingBackend, ask


@rft_handler
async def agent(payload):
    return {"reward": float((await ask(payload["prompt"])).message.content)}


class SlowToLoad(CheckpointingBackend):
    def __init__(self, url, run_dir):
        super().__init__(SimpleNamespace(url=url), run_dir)
        self.flag = run_dir.with_name("loading")

    async def start(self, chat_format="auto"):
        while self.flag.exists():
            await asyncio.sleep(0.02)
        return await super().start()


if __name__ == "__main__":
    url = sys.argv.pop(1)
    run.backend_for = lambda config, run_dir, _: SlowToLoad(url, run_dir)
    main()
