"""gpu.py's stages for the whole `rftkit train`: GRPO, the warm start, and timing beside TRL."""

import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import gpu_agent
import gpu_models as shared
import torch
import trainer_work

from rftkit.backends.embedded.model.devices import release_memory
from rftkit.store import Store

_LEAST_GAIN, _LEAST_IMITATED = 0.15, 0.8
_MOST_SHARE = 2  # of an update's target. One that moves further is to be shrunk.
_TRANSCRIPTS, _HELD_OUT = 80, "supervised_held_out_loss"


def as_messages(tokens):
    return [{"role": "user", "content": " ".join(map(shared.word, tokens))}]


class Project:
    """The smallest of the models, with a task for each group of each step.

    With no `rate`, each update sizes itself.
    """

    def __init__(self, card, folder, steps, groups, prompt_tokens, max_tokens, rate=None):
        size = self._size = "small" if card.dry_run and not rate else shared.sizes(card)[0]
        self._folder = folder
        self.model = shared.saved(size, card.device, folder.parent)
        release_memory()
        self.prompts = list(map(as_messages, shared.prompts(steps * groups, prompt_tokens, size)))
        folder.mkdir()
        rows = (json.dumps({"prompt": prompt}) for prompt in self.prompts)
        (folder / "tasks.jsonl").write_text("\n".join(rows))
        (folder / "rft.toml").write_text(f"""
            model = {json.dumps(str(self.model))}
            agent.target = {json.dumps(f"{Path(gpu_agent.__file__).resolve()}:respond")}
            tasks.train = "tasks.jsonl"
            sampling.max_tokens = {max_tokens}
            backend.device = "{card.device.handle}"
            backend.dtype = "{card.dtype}"
            backend.max_context = 4096
            [train]
            steps = {steps}
            groups_per_step = {groups}
            group_size = {trainer_work.GROUP_SIZE}
            adaptive_groups = false
            {f"learning_rate = {rate}" if rate else ""}
            lora_rank = {trainer_work.LORA_RANK}
            lora_alpha = {trainer_work.LORA_ALPHA}
        """)

    def add_warm_start(self, words, settings=""):
        """Transcripts whose replies are drawn from these few words. Their prompts are new ones."""
        rng, tasks = random.Random(0), len(self.prompts)
        prompts = shared.prompts(tasks + _TRANSCRIPTS, 32, self._size)[tasks:]
        with (self._folder / "transcripts.jsonl").open("w") as file:
            for tokens in prompts:
                reply = {"role": "assistant", "content": " ".join(rng.choices(words, k=8))}
                row = {"messages": [*as_messages(tokens), reply], "reward": 1}
                print(json.dumps(row), file=file)
        with (self._folder / "rft.toml").open("a") as config:
            print(f'[warm_start]\ntranscripts = "transcripts.jsonl"\n{settings}', file=config)

    def train(self, kill_after=None):
        """The recorded steps, once it has ended or has been killed in the step after that one."""
        run = self._folder / "run"
        command = [sys.executable, "-m", "rftkit", "train", self._folder, "--run-dir", run]
        with subprocess.Popen(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True) as it:
            for line in it.stderr:
                print(line, end="", file=sys.stderr)
                if line.startswith(f"step {kill_after}/"):
                    time.sleep(0.05)
                    it.kill()
        if it.returncode != (-9 if kill_after else 0):
            sys.exit(f"rftkit train ended with status {it.returncode}.")
        with Store.read(run) as store:
            return store.steps()


def learn_and_resume(card, scratch):
    steps, rate = 12, 1e-2 if card.dry_run else 5e-4
    project = Project(card, scratch / "learning", steps, 4, 32, 16, rate)
    before = project.train(kill_after=4)
    yield {"killed_after_steps": len(before), "passed": len(before) < steps}
    done = project.train()
    rewards = [step.reward_mean for step in done]
    resumed = done[: len(before)] == before and [s.step for s in done] == [*range(1, steps + 1)]
    yield {
        "rewards": [round(reward, 2) for reward in rewards],
        "resumed": resumed,
        "logprob_gap_max": max(step.metrics.get("logprob_gap_max", 0) for step in done),
        "warnings": sorted({str(each).partition(":")[0] for step in done for each in step.alarms}),
        "passed": resumed and fmean(rewards[-2:]) > fmean(rewards[:2]) + _LEAST_GAIN,
    }


def sized_updates(card, scratch):
    """The default update, which must steer by a movement that is measured in 16 bits.

    Random weights are sure of no token, and so hardly move. A warm start first gives them a choice
    between four words, two of which are rewarded.
    """
    project = Project(card, scratch / "sizing", 8, 6, 32, 8)
    project.add_warm_start(["a4", "b5", "a6", "b7"], "epochs = 3")
    steps = [step for step in project.train() if not step.supervised]
    rewards = [step.reward_mean for step in steps]
    updates = [step.metrics for step in steps if "movement" in step.metrics]
    shares = [each["movement"] / each["movement_target"] for each in updates]
    is_steered = all(0 < share <= _MOST_SHARE for share in shares)
    yield {
        "rewards": [round(reward, 2) for reward in rewards],
        "shares_of_the_target": [round(share, 2) for share in shares],
        "learning_rates": [float(f"{each['learning_rate']:.2g}") for each in updates],
        "shrunk": sum(each["kept"] < 1 for each in updates),
        "seconds_an_update": fmean(s.seconds - s.metrics["collect_seconds"] for s in steps[1:]),
        "passed": is_steered and fmean(rewards[-2:]) > fmean(rewards[:2]) + _LEAST_GAIN,
    }


def warm_start(card, scratch):
    """The default warm start, on replies that earn the whole reward, and then a step of GRPO."""
    project = Project(card, scratch / "warm-start", 1, 4, 32, 8)
    project.add_warm_start(["a4", "a6", "a8", "a10"])
    *imitating, last = project.train()
    losses = [step.metrics[_HELD_OUT] for step in imitating if _HELD_OUT in step.metrics]
    tokens = sum(step.trained_tokens for step in imitating)
    yield {
        "steps": len(imitating),
        "held_out_losses": [round(loss, 2) for loss in losses],
        "reply_tokens_a_second": tokens / sum(step.seconds for step in imitating),
        "reward_after": last.reward_mean,
        "passed": min(losses) < losses[0] and last.reward_mean > _LEAST_IMITATED,
    }


def beside_trl(card, scratch):
    """Each side's first step loads kernels, and is left out."""
    if not find_spec("trl"):
        sys.exit("This stage needs TRL. Run: pip install trl==1.20.0")
    groups, prompt_tokens, max_tokens = (2, 32, 8) if card.dry_run else (16, 512, 64)
    rate = trainer_work.LEARNING_RATE
    project = Project(card, scratch / "timing", 3, groups, prompt_tokens, max_tokens, rate)
    ours = project.train()[1:]
    seconds = fmean(step.seconds for step in ours)
    yield {
        "trainer": "rftkit",
        "seconds_a_step": seconds,
        "collecting": fmean(step.metrics["collect_seconds"] for step in ours),
        "tokens": sum(step.trained_tokens for step in ours),
    }

    import trainer_trl

    work = project.prompts, gpu_agent.reward, groups, max_tokens, scratch / "trl"
    # A GPU is faster with larger batches, and TRL should have the largest that fits.
    for at_once in (1,) if card.dry_run else (4, 2, 1):
        with suppress(*[torch.OutOfMemoryError] * (at_once > 1)):
            settings = card.dtype, card.dry_run, at_once
            theirs = trainer_trl.timed(str(project.model), *work, *settings)[1:]
            break
        release_memory()
    peer = fmean(step["seconds"] for step in theirs)
    yield {
        "trainer": "TRL",
        "groups_at_once": at_once,
        "seconds_a_step": peer,
        "tokens": sum(step["trained_tokens"] for step in theirs),
        "times_rftkits": peer / seconds,
    }
