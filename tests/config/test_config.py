import subprocess
import sys

import pytest

from rftkit.config.loading import load_config
from rftkit.errors import UsageError
from rftkit.rollouts.backend_setup import sampling_warnings
from rftkit.tasks import BUILT_IN_AGENT

MINIMAL = 'model = "m"\n[agent]\ntarget = "agent.py:f"\n[tasks]\ntrain = "t.jsonl"\n'


def load(folder, text, *overrides):
    (folder / "rft.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(folder, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "[train]\nlearnig_rate = 1", "Did you mean train.learning_rate?"),
        (MINIMAL + "[train]\nmax_tokens = 1", "sampling.max_tokens"),
        (MINIMAL + "[trian]\nsteps = 1", "trian is not a setting. Did you mean train?"),
        (MINIMAL + "[train]\ngroup_size = 1", "train.group_size: should be greater .* it is 1"),
        (MINIMAL + "[train]\nlearning_rate = nan", "train.learning_rate"),
        (MINIMAL + "[train]\nsteps = 1\nepochs = 1", "remove one"),
        (MINIMAL + "[sampling]\ntemperature = 0", "sampling.temperature"),
        (MINIMAL + "[train", r"not valid TOML.*(line 6|end of document)"),
        ("train = 3\n" + MINIMAL, r"train must be a table"),
        (MINIMAL.replace('model = "m"', ""), "model is required"),
        (MINIMAL.replace("agent.py:f", "agent.py"), "agent.target: .*does not name a function"),
        ("#" * 2_000_000, "larger than 1 MiB"),
    ],
    ids=lambda value: value[-25:],
)
def test_each_mistake_gets_its_own_message(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    saved = MINIMAL.replace("\n", "\r\n").encode("utf-8-sig")
    assert load(tmp_path, saved) == load(tmp_path, MINIMAL)


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_a_config_that_is_not_utf8_is_refused(tmp_path, encoding, line):
    with pytest.raises(UsageError, match=rf"rft\.toml, line {line}, is not UTF-8"):
        load(tmp_path, f"\n# £5 refund\n{MINIMAL}".encode(encoding))


def test_overrides_take_toml_values_or_bare_text(tmp_path):
    config = load(
        tmp_path, MINIMAL + "[train]\nepochs = 2", "train.steps=5", "model=a/b", "eval.every = 3"
    )
    assert (config.train.steps, config.train.epochs) == (5, None)
    assert (config.model, config.eval.every) == ("a/b", 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "--set takes key=value"),
        ("=1", "--set takes key=value"),
        ("model.name=x", "--set model.name: model is not a table"),
    ],
)
def test_a_malformed_override_is_refused(tmp_path, override, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, MINIMAL, override)


def test_paths_are_relative_to_the_file(tmp_path):
    assert load(tmp_path, MINIMAL).model_source == "m"
    (tmp_path / "m").mkdir()
    assert load(tmp_path, MINIMAL).model_source == str(tmp_path / "m")


def test_importing_without_the_extra_gives_the_command():
    code = "import sys; sys.modules['aiohttp'] = None; import rftkit.training"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.strip().endswith("pip install 'rftkit[train]'")


@pytest.mark.parametrize(("kind", "warned"), [("embedded", 0), ("vllm", 0), ("art-local", 1)])
def test_a_temperature_is_warned_of_only_where_the_learner_may_ignore_it(kind, warned):
    tables = {"backend": {"kind": kind}, "sampling": {"temperature": 0.7}}
    config = load_config({"model": "m", "tasks": {"train": "t.csv"}, **tables})
    assert len(sampling_warnings(config, config.backend.capabilities)) == warned


@pytest.mark.parametrize(
    ("variables", "kind", "message"),
    [
        ({"messages": 1}, "embedded", "`messages` cannot be set"),
        ({"a %} b": 1}, "embedded", "cannot be set as a variable"),
    ],
)
def test_template_variables_that_cannot_work_are_refused(variables, kind, message):
    tables = {"backend": {"kind": kind}, "model_options": {"chat_template_kwargs": variables}}
    with pytest.raises(UsageError, match=message):
        load_config({"model": "m", "tasks": {"train": "t.csv"}, **tables})


@pytest.mark.parametrize(
    ("agent", "tasks", "is_built_in", "weight"),
    [
        ({}, {"mcp": "server"}, True, 0),
        ({}, {"mcp": "server", "train": "t.jsonl"}, True, 0),
        ({}, {"description": "Help."}, True, 0.5),
        ({"grader": "grade.py:grade"}, {"mcp": "server"}, True, None),
        ({"command": ["agent"]}, {"description": "Help."}, False, None),
        ({"target": "agent.py:f"}, {"mcp": "server"}, False, None),
    ],
)
def test_who_runs_and_judges_written_tasks(agent, tasks, is_built_in, weight):
    config = load_config({"model": "m", "agent": agent, "tasks": {**tasks, "model": "openai/w"}})

    assert (config.agent.target == BUILT_IN_AGENT) == is_built_in
    assert config.rules.judge_weight == weight
