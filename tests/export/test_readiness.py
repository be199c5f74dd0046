"""A plain `export` ships nothing useless, and says what the gate said."""

import random

import pytest

from rftkit import rft_handler
from rftkit.errors import RunError, UsageError
from rftkit.export import contents
from rftkit.export.model import export_model
from tests.support.gating import gated, save_adapter, trained_run
from tests.support.training import ScriptedBackend, ask, run_with, write_transcripts


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Gives what was said. The scripted model has no weights to write."""
    monkeypatch.setattr(contents, "write_contents", lambda *_: None)

    def exporting(step=None):
        said = []
        export_model(tmp_path / "run", step, None, tmp_path / "out", said.append)
        return "\n".join(said)

    return exporting


def succeeding(rates):
    """An agent whose chance of success under each policy step is given."""
    dice = random.Random(0)

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        rate = rates[int(payload["model_name"].partition("@")[2])]
        return (dice.random() < rate) + dice.random() / 100

    return agent


@pytest.mark.parametrize("dies_at", [1, 2])
async def test_a_run_that_was_killed_in_its_warm_start(tmp_path, vllm, export, dies_at):
    class Dying(ScriptedBackend):
        async def train_supervised(self, batches):
            if self.step + 1 == dies_at:
                raise RunError("Killed.")
            return await super().train_supervised(batches)

    source = write_transcripts(tmp_path / "good.jsonl", [(f"q{n}", "a") for n in range(60)])
    with pytest.raises(RunError, match="Killed"):
        await run_with(tmp_path, Dying(vllm), succeeding([]), warm_start={"transcripts": source})
    save_adapter(tmp_path / "run", dies_at - 1)

    with pytest.raises(UsageError, match=r"warm start is unfinished.*--step"):
        export()
    assert not (tmp_path / "out").exists()
    assert "Exporting" in export("best")


async def test_a_run_whose_best_is_the_untrained_model(tmp_path, backend, export):
    await run_with(tmp_path, backend, succeeding([1, 0]), validation="vw")
    save_adapter(tmp_path / "run", 0)
    with pytest.raises(UsageError, match="no checkpoint validated better than the untrained"):
        export()


@pytest.mark.parametrize(
    ("rates", "has_collapsed"),
    [
        ([0.5, 0.7, 0.8, 0.1, 0, 0], True),
        ([0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.3, 0.1, 0.1, 0.1], True),
        ([0.5] * 12, False),
        ([0.1, 0.2, 0.4, 0.8, 0.7, 0.7], False),
    ],
)
async def test_a_run_with_no_validation(tmp_path, backend, export, rates, has_collapsed):
    await run_with(tmp_path, backend, succeeding(rates), *"abcdefgh", train={"steps": len(rates)})
    save_adapter(tmp_path / "run", backend.step)
    if has_collapsed:
        with pytest.raises(UsageError, match=r"training reward fell from 0\.[5-8]"):
            export()
    assert "Gate: none has run on these weights." in export("best" if has_collapsed else None)


async def test_the_latest_verdict_is_printed(tmp_path, export):
    await trained_run(tmp_path, train={"steps": 2})
    await gated(tmp_path, ["0"] * 20, ["1"] * 20)
    assert "Gate: Fail: the tuned model is more than 0.2 worse than production." in export()
    save_adapter(tmp_path / "run", 1)
    assert "Its latest verdict, on those after step 2, was: fail." in export()
