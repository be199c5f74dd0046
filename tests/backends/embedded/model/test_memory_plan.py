"""The estimate that is made before loading: what it plans, prints and refuses."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.backends.embedded import loading
from rftkit.backends.embedded.model.devices import Device
from rftkit.backends.embedded.model.footprint import Footprint
from rftkit.backends.embedded.model.lora import Lora
from rftkit.backends.embedded.model.memory_plan import GIB, Planner
from rftkit.errors import UsageError
from tests.support.documents import ROOT
from tests.support.meta_device import config_of, planner_for
from tests.support.tiny_models import ARCHITECTURES, save_model, tokenizer


def test_a_context_that_does_not_fit_is_refused_with_the_longest_that_does():
    with pytest.raises(UsageError, match=r"(?s)32,768 tokens.*backend\.max_context = 4096\."):
        planner_for("8B", 24, max_context=32768).plan()
    assert planner_for("8B", 24, max_context=4096).plan().window == 4096


def test_the_default_context_is_shortened_aloud(caplog):
    assert planner_for("4B", 24).plan().window == 16384
    assert "context is 16,384 tokens, since 32,768 do not fit" in caplog.text


@pytest.mark.parametrize(
    ("planner", "advice"),
    [
        (lambda: planner_for("8B", 16), r"room for 13\.5\. Use a smaller model"),
        (
            lambda: planner_for("8B", 24, dtype="float32"),
            '"bfloat16" and backend.max_context = 4096',
        ),
        (lambda: planner_for("8B", 24, rank=128, max_context=4096), r"train\.lora_rank = 8"),
        (lambda: planner_for("4B", 24, memory_gb=20, max_context=4096), r"memory_gb is 20.*13\.0"),
    ],
)
def test_other_refusals_name_their_fix(planner, advice):
    with pytest.raises(UsageError, match=advice):
        planner().plan()


def test_a_card_that_others_use_is_named_as_the_cause():
    planner = planner_for("8B", 80)
    planner = replace(planner, device=replace(planner.device, free=10 * GIB))
    with pytest.raises(UsageError, match=r"Other programs hold 64\.5 GiB"):
        planner.plan()


def test_the_refusal_comes_before_any_weight_is_read(tmp_path, monkeypatch):
    config_of("8B").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    machine = Device(torch.device("cpu"), torch.float32, 24 * GIB)
    monkeypatch.setattr(loading, "find_device", lambda settings: machine)
    with pytest.raises(UsageError, match=r"does not fit on cpu.*30\.5 GiB.*bfloat16"):
        loading.load_model(str(tmp_path), BackendSettings(), LearnerSettings())


def test_the_budget_counts_all_but_the_weights():
    plan = planner_for("4B", 80, max_context=16384, memory_gb=20).plan()
    assert plan.total - plan.footprint.weights == pytest.approx(20 * GIB, rel=1e-3)
    assert plan.chunk_tokens(1024) > 1.5 * plan.chunk_tokens(16384)


def test_a_budget_that_the_context_must_exceed_gets_a_warning(caplog):
    planner_for("4B", 80, memory_gb=4).plan()
    assert "needs 19.7 GiB, and gets it. To stay within it, set backend.max_context" in caplog.text
    caplog.clear()
    assert planner_for("4B", 80, memory_gb=4, max_context=4096).plan().window == 4096
    assert not caplog.text


def test_sizes_that_vary_by_layer_count_at_their_largest():
    sizes = {"num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 16}
    config = AutoConfig.for_model("gemma4_text", **sizes, global_head_dim=32)
    assert Footprint.of(config, torch.float32, 8).keys == 2 * 6 * 32 * 4


def test_the_start_says_the_device_the_dtype_and_the_plan(llama, caplog):
    caplog.set_level("INFO", "rftkit")
    loading.load_model(llama, BackendSettings(device="cpu"), LearnerSettings())
    assert "Device: cpu, float32, context of 2,048 tokens.\nMemory: up to about" in caplog.text


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_weights_and_adapters_are_counted_exactly(tmp_path, architecture):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, architecture))
    footprint = Footprint.of(model.config, torch.float32, 8)
    assert footprint.weights == sum(weight.nbytes for weight in model.parameters())
    assert footprint.adapter == 9 * sum(w.nbytes for w in Lora(model, 8, 16).weights.values())


def test_the_docs_table_is_the_planners():
    def longest(planner: Planner):
        try:
            return f"{planner.plan().window // 1024}k"
        except UsageError:
            return "Does not fit"

    page = (ROOT / "docs/backends.md").read_text()
    for size in ("1.5B", "4B", "8B"):
        planners = [planner_for(size, gigabytes) for gigabytes in (16, 24, 48, 80)]
        weights = f"{planners[0].footprint.weights / GIB:.1f} GiB"
        assert f"{size} | {weights} | {' | '.join(map(longest, planners))} |" in page
