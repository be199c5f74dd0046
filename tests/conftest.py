"""Keeps every test, and every process that a test starts, on loopback."""

import gc
import os

import pytest

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-west-2",
    AWS_EC2_METADATA_DISABLED="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="disabled",
    DO_NOT_TRACK="1",
    # Tiny models gain nothing from threads, and idle ones spin on a busy machine.
    OMP_NUM_THREADS="1",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "OTEL_EXPORTER_OTLP_ENDPOINT", "WANDB_API_KEY"):
    os.environ.pop(name, None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log half a surrogate pair, which xdist's workers cannot send."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="module", autouse=True)
def no_garbage_from_other_files():
    """Left to itself, Python's collector fails whichever test it happens to run in.

    Walking all that the suite imports takes over a second, which eats into short deadlines. It
    also finalises other files' clients, which then log their closed event loops. What is frozen
    is not walked again.
    """
    gc.collect()
    gc.freeze()


# These import late, because some tests also run where only the SDK is installed.
@pytest.fixture
def vllm():
    from tests.support.fake_vllm import FakeVllm

    with FakeVllm() as server:
        yield server


@pytest.fixture
def backend(vllm):
    from tests.support.training import ScriptedBackend

    return ScriptedBackend(vllm)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("llama"))
