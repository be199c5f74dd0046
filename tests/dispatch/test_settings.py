import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from rftkit.dispatch import AgentSettings, create_dispatcher
from rftkit.dispatch.kinds import KINDS
from rftkit.errors import UsageError
from tests.support.fake_aws import AGENTCORE_ARN, LAMBDA_ARN
from tests.support.hosts import HOSTS

FILE = "agent.py:handler"
URL = "http://127.0.0.1:8080"


@pytest.mark.parametrize(
    ("table", "kind"),
    [
        ({}, "in-process"),
        ({"target": "my.agents:Bot.handle"}, "in-process"),
        ({"target": FILE, "python": ".venv"}, "processes"),
        ({"target": FILE, "processes": 4, "restart_after": 9}, "processes"),
        ({"target": FILE, "processes": 4, "ray_address": "auto"}, "ray"),
        ({"target": [URL, URL], "contract": "toolkit_config"}, "http"),
        ({"target": AGENTCORE_ARN, "qualifier": "DEFAULT"}, "agentcore"),
        ({"target": f"{LAMBDA_ARN}:$LATEST"}, "lambda"),
        ({"command": ["node", "agent.js"], "grader": FILE, "start_timeout": 9}, "command"),
    ],
)
def test_the_target_chooses_the_host_and_a_saved_table_loads_again(table, kind):
    settings = AgentSettings(**table)

    assert settings.kind is KINDS[kind]
    assert AgentSettings(**settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"target": "agent.py"}, "agent.py:function"),
        ({"target": "localhost:8080"}, "starts with http://"),
        ({"target": "ftp://host"}, "http://host:port"),
        ({"target": "http://host:port"}, "http://host:port"),
        ({"target": []}, "one or more"),
        ({"target": [URL, FILE]}, "one or more"),
        ({"target": [URL, LAMBDA_ARN]}, "one or more"),
        ({"target": [URL, "http://host:port"]}, "http://host:port"),
        ({"target": "arn:aws:s3:::bucket"}, "is neither arn:aws:bedrock-agentcore"),
        ({"target": URL, "python": "python"}, "agent.python is for .* behind a URL"),
        ({"target": FILE, "python": "python", "ray_address": "auto"}, "runs on Ray"),
        ({"target": FILE, "restart_after": 5}, "or set agent.processes"),
        ({"target": FILE, "contract": "toolkit_config"}, "agent.contract is for"),
        ({"target": LAMBDA_ARN, "sessions_per_second": 5}, "runs on Lambda"),
        ({"target": f"{LAMBDA_ARN}:3", "qualifier": "live"}, "already names a version"),
        ({"target": URL, "contract": "toolkit_rollout"}, "go together"),
        ({"target": URL, "s3_bucket": "results"}, "go together"),
        ({"command": "node agent.js"}, "no shell runs it"),
        ({"command": ["agent"], "env": ["KEY=secret"]}, "only the names of variables"),
        ({"command": ["agent"], "env": {"KEY": "secret"}}, "only the names of variables"),
        ({"target": FILE, "env": ["KEY"]}, "is for an agent that runs as a command"),
        ({"target": FILE, "columns": []}, "is for an agent that runs as a command"),
        ({"command": []}, "list the program"),
        ({"command": ["agent", "--port", 80]}, "each argument as text"),
        ({"command": ["agent"], "target": FILE}, "both name the agent"),
        ({"command": ["agent"], "processes": 2}, "this one runs as a command"),
        ({"grader": "grade.py"}, "grade.py:function"),
        ({"timeout": 0}, "greater than 0"),
        ({"error_reward": float("nan")}, "finite"),
        ({"concurrency": 10**6}, "10000"),
        ({"timout": 5}, "Extra inputs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(table, message):
    with pytest.raises(ValidationError, match=message):
        AgentSettings(**table)


def test_fewer_commands_run_at_once_unless_the_config_says_so():
    assert AgentSettings(command=["agent"]).concurrency == 32
    assert AgentSettings(command=["agent"], concurrency=256).concurrency == 256


def test_every_kind_names_real_keys_and_has_a_host_in_the_contract_suite():
    named = {key for kind in KINDS.values() for key in kind.keys + kind.selected_by_keys}

    assert named - set(AgentSettings.model_fields) == set()
    assert set(KINDS) - {"command"} == set(HOSTS)  # A command has no handler: test_command.py


def test_a_missing_extra_gives_the_command_to_type(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "rftkit.dispatch.ray_cluster", raising=False)
    with pytest.raises(UsageError, match=r"pip install 'rftkit\[ray\]'"):
        create_dispatcher(AgentSettings(target=FILE, ray_address="auto"), root=Path())
