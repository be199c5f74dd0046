"""The built wheel: alone on the oldest Python that the SDK supports, and as a newcomer uses it."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.documents import ROOT, SHELLS, Sample, blocks, commands
from tests.support.fake_job_runtime import Service
from tests.support.tiny_models import save_model

UV = [sys.executable, "-m", "uv", "--quiet"]

README = [ROOT / "README.md"]
# Each of these imports ART in a new process, so the default suite leaves that to `train`.
LOADING_A_MODEL = ("check", "eval", "serve", "export")

AGENT = """
import asyncio, json, sys
import rftkit

@rftkit.rft_handler
def sync(payload):
    rftkit.emit_reward(0.5)
    return 1

@rftkit.rft_handler
async def streaming(request):
    yield {"reward": request.instance["score"]}

async def main(first, second):
    sync(first)
    async for _ in streaming(rftkit.RolloutRequest(**second)):
        pass

asyncio.run(main(*json.loads(sys.argv[1])))
print(json.dumps({"version": sys.version_info[:2], "names": [
    name for name in rftkit.__all__ if getattr(rftkit, name)
]}))
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def python_310():
    """uv knows its own interpreters and those on the path, but not pyenv's inactive ones."""
    if shutil.which("pyenv"):
        versions = Path(output_of("pyenv", "root").strip()) / "versions"
        for python in versions.glob("3.10.*/bin/python"):
            return python
    return "3.10"


def installed(folder, python, *requirements):
    output_of(*UV, "venv", "--no-project", "--python", python, folder)
    output_of(*UV, "pip", "install", "--python", folder, *requirements, cwd=folder)
    return folder


def source_files():
    listed = output_of("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    return [Path(name) for name in listed.split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(*UV, "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def venv(wheel):
    return installed(wheel.with_name("venv"), python_310(), wheel)


def test_the_base_install_is_small(venv):
    listed = json.loads(output_of(*UV, "pip", "list", "--python", venv, "--format", "json"))
    names = {package["name"] for package in listed}
    size = sum(file.stat().st_size for file in (venv / "lib").rglob("*") if file.is_file())

    assert "rftkit" in names
    assert len(names) <= 15
    assert size <= 30_000_000
    assert not names & {"torch", "openpipe-art", "botocore"}


def test_rollouts_run_with_nothing_else_installed(venv):
    import rftkit

    with Service() as service:
        payloads = [service.payload("r1"), service.payload("r2", instance={"score": 2})]
        environment = {"RFT_ALLOWED_ENDPOINTS": service.url}
        command = [venv / "bin/python", "-I", "-c", AGENT, json.dumps(payloads)]
        printed = json.loads(output_of(*command, env=environment))

    assert printed == {"version": [3, 10], "names": rftkit.__all__}
    assert service.rewards == {"r1": [[1.5]], "r2": [[2.0]]}


@pytest.mark.parametrize(
    "extra", ["openai", "anthropic", "bedrock", "strands", "langchain", "litellm"]
)
def test_an_adapter_without_its_framework_names_the_extra(extra, venv):
    command = [venv / "bin/python", "-I", "-c", f"import rftkit_adapters.{extra}"]

    error = subprocess.run(command, capture_output=True, text=True).stderr

    assert error.strip().endswith(f"pip install 'rftkit[{extra}]'")


def test_importing_the_sdk_loads_nothing_heavy():
    """Checked here, where all of these are installed."""
    loaded = output_of(sys.executable, "-c", "import rftkit, sys; print(*sys.modules)").split()

    assert not {"torch", "art", "botocore", "pydantic", "openai", "numpy"} & set(loaded)


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    packaged = {
        path.relative_to(top).as_posix()
        for top in (ROOT / "src", ROOT / "adapters")
        for path in top.glob("rftkit*/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {"rftkit/config/starter/rft.toml", "rftkit/export/templates/first.jinja"} <= packaged
    with zipfile.ZipFile(wheel) as archive:
        assert not packaged - set(archive.namelist())


def readme_steps():
    """In the README's order: ("file", name, text), ("cd", folder) and ("rftkit", *arguments).

    ("&", script) is an example's script that runs in the background.
    """
    for block in blocks(*SHELLS, "python", "toml", pages=README):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", block.text):
            yield "file", named[1], block.text
        for line in block.text.replace("\\\n", " ").splitlines():
            for part in line.partition(" #")[0].split("&&"):
                if part.split()[:1] == ["cd"]:
                    yield "cd", part.split()[1]
                if script := re.fullmatch(r"python (examples/\S+) &", part.strip()):
                    yield "&", script[1]
                for arguments in commands(Sample(block.page, block.line, part.strip())):
                    yield "rftkit", *arguments


def run_briefly(rftkit, arguments, folder):
    """With a tiny model in the place of each config's own, and one short step."""
    for config in folder.glob("**/rft.toml"):
        name = re.search(r'^model = "(.*?)"', config.read_text(), re.M)[1]
        save_model(config.parent / name, max_position_embeddings=4096)
        if not config.with_name("tasks.csv").exists():
            shutil.copy(ROOT / "src/rftkit/config/starter/tasks.csv", config.parent)
    if arguments[0] in ("train", "check", "eval"):
        arguments += ["--set=train.steps=1", "--set=train.groups_per_step=1"]
    if "examples/support" in arguments:
        arguments += ["--set=warm_start.max_tasks=4"]
    if arguments[0] == "export":
        # Random weights learn nothing in a step, so no checkpoint is exported unless it is named.
        arguments += ["--step=latest"]
    if arguments[0] not in ("ui", "serve", "worker"):
        done = subprocess.run([rftkit, *arguments], cwd=folder, capture_output=True, text=True)
        # A model with random weights has problems, and `check` says so.
        assert done.returncode == (arguments[0] == "check"), (arguments, done.stderr)
        assert "Traceback" not in done.stderr
        return
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([rftkit, *arguments, "--port=0"], cwd=folder, **pipes) as server:
        try:
            assert any("http://127.0.0.1:" in line for line in server.stdout), arguments
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "left_out", [LOADING_A_MODEL, pytest.param((), marks=pytest.mark.full)], ids=["quick", "all"]
)
@pytest.mark.timeout(1200)
def test_the_readmes_commands_work_from_the_wheel(wheel, tmp_path, monkeypatch, request, left_out):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    venv = installed(tmp_path / "venv", sys.executable, "--no-deps", wheel)
    # This environment's packages, without its link to the source.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = output_of(venv / "bin/python", "-I", "-c", "import rftkit; print(rftkit.__file__)")
    assert Path(where.strip()).is_relative_to(venv)

    (folder := tmp_path / "work").mkdir()
    ran = set()
    for kind, first, *rest in readme_steps():
        if kind == "file":
            (folder / first).write_text(*rest)
        elif kind == "cd":
            (folder := folder / first).mkdir(exist_ok=True)
        elif kind == "&":
            if not left_out:
                example = Path(first).parent
                shutil.copytree(ROOT / example, folder / example, ignore=lambda *_: ["runs"])
                server = subprocess.Popen([venv / "bin/python", first], cwd=folder)
                request.addfinalizer(lambda server=server: (server.kill(), server.wait()))
        elif first not in left_out and not (left_out and first in ran):
            run_briefly(venv / "bin/rftkit", [first, *rest], folder)
            ran.add(first)
    assert "train" in ran


def git_url(folder):
    """A repository of the working tree as it stands, committed or not."""
    for path in source_files():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, folder / path)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        output_of("git", *step, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_newcomer_installs_with_no_constraints_and_trains(source, wheel, tmp_path, monkeypatch):
    for name in ("UV_CONSTRAINT", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    url = wheel.as_uri() if source == "wheel" else git_url(tmp_path / "repository")
    rftkit = installed(tmp_path / "venv", sys.executable, f"rftkit[train] @ {url}") / "bin/rftkit"
    # That the starter learns need be shown only once.
    shorter = ["--set", "train.steps=2"] if source == "git" else []

    output_of(rftkit, "init", "my-agent", cwd=tmp_path)
    output_of(rftkit, "train", "my-agent", *shorter, cwd=tmp_path)

    run = json.loads(output_of(rftkit, "show", "my-agent/runs/default", "--json", cwd=tmp_path))
    assert run["status"] == "completed"
    assert run["steps"][-1]["policy_step"] > 0
    assert shorter or run["evals"][-1]["pass_at_1"] > run["evals"][0]["pass_at_1"] + 0.15
