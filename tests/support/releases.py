"""A project with a tiny real model, and the code of an earlier release to run it with."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, shipping
from tests.support.tiny_models import save_model

AGENT = """
import random
from openai import OpenAI
from rftkit import rft_handler
from rftkit_adapters.openai import wrap_client

client = wrap_client(OpenAI(api_key="unused", base_url="http://127.0.0.1:9"))

@rft_handler
def agent(payload):
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
    return {"reward": random.random()}
"""


def unpack_the_release(folder, release):
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"It needs the project's history back to {release}.")
    subprocess.run(["tar", "-x", "src", "adapters"], input=archive.stdout, cwd=folder, check=True)


def project_of_the_release(folder, release):
    unpack_the_release(folder, release)
    save_model(folder / "model")
    (folder / "agent.py").write_text(AGENT)
    (folder / "rft.toml").write_text(f'{shipping.CONFIG}agent.target = "agent.py:agent"')
    (folder / "tasks.csv").write_text("prompt\none\ntwo\nthree\nfour\n")
    return folder


def run_the_release(folder, *words):
    subprocess.run(
        [sys.executable, "-m", "rftkit", *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": f"{folder / 'src'}:{folder / 'adapters'}"},
        check=True,
    )
