"""An agent that writes down each reward that the runtime acknowledged, beside its own file."""

import json
import os
import random
import time
import urllib.request
from pathlib import Path

from rftkit import current_rollout, rft_handler

HERE = Path(__file__).parent


def post(url, body):
    headers = {"Content-Type": "application/json", **current_rollout().headers}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    urllib.request.urlopen(request, timeout=240).close()


@rft_handler
def handler(payload):
    rollout, metadata = current_rollout(), payload["metadata"]
    (HERE / "workers" / str(os.getpid())).touch()
    # Keeps the run from ending before the test has made all its kills.
    while (HERE / "acknowledged").read_text().count("\n") >= int((HERE / "allowed").read_text()):
        time.sleep(0.05)
    messages = [{"role": "user", "content": payload["prompt"]}]
    post(f"{rollout.base_url}/chat/completions", {"model": "production", "messages": messages})
    time.sleep(random.uniform(0, 0.1))
    reward = random.random()
    names = {"JobArn": metadata["job_arn"], "TrajectoryId": metadata["trajectory_id"]}
    post(f"{metadata['endpoint']}/update-reward", {**names, "Rewards": [reward]})
    with (HERE / "acknowledged").open("a") as file:
        file.write(f"{rollout.id} {reward!r}\n")
