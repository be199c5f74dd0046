"""A merged export in the real Ollama and llama.cpp."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import urllib3

from tests.support.peers import program

# ggml's threads spin as they wait for each other, so on a busy machine two are far slower than one.
ONE_THREAD = "PARAMETER num_thread 1\n"


@contextmanager
def server(command, ready, **variables):
    """A program on a free loopback port, for which PORT stands in its arguments and variables."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    variables = os.environ | {k: str(v).replace("PORT", port) for k, v in variables.items()}
    command, url = [str(word).replace("PORT", port) for word in command], f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=variables) as process:
        try:
            while process.poll() is None:
                with suppress(urllib3.exceptions.HTTPError):
                    if urllib3.request("GET", url + ready, retries=False).status == 200:
                        break
                time.sleep(0.2)
            assert process.poll() is None, f"{command[0]} did not start"
            yield url, variables
        finally:
            process.terminate()


@contextmanager
def ollama_with(export, home):
    """Its URL, and a function that runs its command in the export. It has made `direct` of that."""
    binary = program("ollama", "ollama=0.24.0=cpu*")
    settings = {"HOME": home, "OLLAMA_HOST": "127.0.0.1:PORT", "OLLAMA_NO_CLOUD": 1}
    with server([binary, "serve"], "/", **settings) as (url, variables):

        def command(*words):
            return subprocess.check_output([binary, *words], cwd=export, env=variables, text=True)

        unconverted = (export / "Modelfile").read_text().replace("FROM ./model.gguf", "FROM .")
        (export / "Direct").write_text(unconverted + ONE_THREAD)
        command("create", "direct", "--file", "Direct")
        yield url, command


def gguf_of(command, folder):
    """Ollama's conversion, with the pre-tokenizer named as llama.cpp's own script names it.

    conda-forge's llama.cpp lacks that script, and is very slow in float16.
    """
    made = re.search(r"^FROM (.+)", command("show", "direct", "--modelfile"), re.M)[1]
    quantize = Path(_llama_server()).with_name("llama-quantize")
    path = folder / "model.gguf"
    named = ["--override-kv", "tokenizer.ggml.pre=str:smollm"]
    subprocess.run([quantize, *named, made, path, "F32"], check=True)
    return path


@contextmanager
def llama_cpp_with(export, gguf, *flags):
    """Its URL."""
    command = [_llama_server(), "-m", gguf, "--host", "127.0.0.1", "--port", "PORT", "--offline"]
    command += ["--chat-template-file", export / "chat_template.jinja", "-c", "2048", "-np", "1"]
    with server([*command, "--threads", "1", *flags], "/health") as (url, _):
        yield url


def _llama_server():
    return program("llama-server", "llama.cpp=9222=cpu*")
