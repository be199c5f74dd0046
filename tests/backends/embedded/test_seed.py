"""A seed repeats a run, under the settings that docs/training.md gives for it."""

from transformers import AutoModelForCausalLM

from rftkit import rft_handler
from rftkit.training.run import run
from tests.backends.contract import weights_of
from tests.support.shipping import in_this_process
from tests.support.tiny_models import save_model
from tests.support.training import ask, config_for


@rft_handler
async def agent(payload):
    reply = await ask(payload["prompt"])
    return {"reward": sum((reply.message.content or "").encode()) / 1000}


async def test_one_seed_gives_the_same_weights_and_another_does_not(tmp_path):
    model = save_model(tmp_path / "model")
    # In bfloat16, as most are published, so that the C kernels take all of it.
    AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)

    async def weights(name, seed):
        config = config_for(
            tmp_path,
            "abc",
            model=model,
            train={"steps": 2, "learning_rate": 0.01, "seed": seed},
            sampling={"max_tokens": 6},
            backend={"device": "cpu", "threads": 1},
            agent={"concurrency": 1},
        )
        await run(config, tmp_path / name, in_this_process(config, tmp_path / name), agent)
        return {key: weight.tolist() for key, weight in weights_of(tmp_path / name, 2).items()}

    assert await weights("first", 1) == await weights("again", 1) != await weights("other", 2)
