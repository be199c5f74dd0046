"""Our names, signatures, model fields and token beside those of AWS's installed SDK."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT

PEER = ROOT / ".venv" / "peers" / "sagemaker"

COMPARE = """
import datetime, inspect, json, botocore.auth, botocore.credentials, pydantic, rftkit
from sagemaker.core.token_generator import SageMakerTokenGenerator
from sagemaker.train import rft
from sagemaker.train.rft.context import get_rollout_context
from rftkit.sdk.credentials import _sign

def shape(thing):
    if isinstance(thing, type) and issubclass(thing, pydantic.BaseModel):
        fields = thing.model_fields.items()
        return {name: "required" if f.is_required() else f.default for name, f in fields}
    parameters = inspect.signature(thing).parameters.values()
    return [[p.name, repr(p.default)] for p in parameters if p.kind != p.KEYWORD_ONLY]

theirs = {name: getattr(rft, name) for name in rft.__all__}
theirs["get_rollout_context"] = get_rollout_context
pairs = {name: [shape(thing), shape(getattr(rftkit, name))] for name, thing in theirs.items()}
for name, method in vars(rft.RolloutFeedbackClient).items():
    if not name.startswith("_"):
        pairs[name] = [shape(method), shape(getattr(rftkit.RolloutFeedbackClient, name))]

botocore.auth.get_current_datetime = lambda: datetime.datetime(2026, 1, 1)
keys = botocore.credentials.Credentials("key", "secret", "session")
pairs["token"] = [SageMakerTokenGenerator().get_token(keys, "us-east-1"), _sign(keys, "us-east-1")]
print(json.dumps(pairs))
"""


@pytest.mark.full
@pytest.mark.timeout(900)
def test_we_match_awss_sdk():
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, PEER], check=True)
    packages = ["sagemaker-train==1.27.0", "--editable", ROOT]
    subprocess.run([*uv, "pip", "install", "-p", PEER, *packages], check=True)

    printed = subprocess.check_output([PEER / "bin/python", "-c", COMPARE], text=True)

    pairs = json.loads(printed.splitlines()[-1])
    # Ours may also be called without the function, to give it options.
    theirs, ours = pairs.pop("sagemaker_rft_handler")
    assert [name for name, _ in theirs] == [name for name, _ in ours]
    # Two optional fields are ours alone. They must survive a handler that takes a typed request.
    for name in ("answered_by", "route_confidence"):
        assert pairs["RolloutMetadata"][1].pop(name) is None
    assert len(pairs) == 15
    assert {name: pair for name, pair in pairs.items() if pair[0] != pair[1]} == {}
