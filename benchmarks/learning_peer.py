"""How soon TRL's GRPOTrainer solves the demo's task, from the very prompts that rftkit renders.

TRL's tool loop needs a chat template that knows tools, which SmolLM2's does not. So it trains only
the first of the two turns, and a task counts as solved once that turn's call is right.
"""

import json
import subprocess
from itertools import count

from learning_projects import HERE, MODEL
from trainer import PEER, install_trl
from transformers import AutoTokenizer

from rftkit.store import Store

RIGHT_CALL = 0.6
"""The demo's reward for it, whatever the model then says."""


def prompts(project, run):
    """The project's training tasks, with each question in the place of one that `run` asked."""
    with Store.read(run.folder) as store:
        rollout = next(iter(store.rollouts()))
        asked = store.task(rollout.slot.task_id).row["prompt"]
        tokens = store.trajectory(rollout.id).turns[0].prompt_token_ids
    text = AutoTokenizer.from_pretrained(MODEL).decode(tokens)
    rows = map(json.loads, project.settings["tasks.train"].read_text().splitlines())
    return [row | {"prompt": text.replace(asked, row["prompt"])} for row in rows]


def trl_curve(runs, project, ours, rate, seed):
    """Yields TRL's step, processor seconds and validation success. Validating is not timed."""
    install_trl()
    folder = runs.folder / project.name / f"trl-{rate:g}-{seed}"
    folder.mkdir(exist_ok=True)
    tasks = folder / "tasks.json"
    tasks.write_text(json.dumps(prompts(project, ours)))
    command = [PEER / "bin/python", HERE / "learning_trl.py", tasks, str(rate), str(seed), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peer:
        times = (float(line.split()[1]) for line in peer.stdout if line.startswith("seconds "))
        for step, seconds in zip(count(1), times):
            settings = {
                "train.init_adapter": folder / str(step),
                "train.steps": 0,
                "eval.success_threshold": RIGHT_CALL,
            }
            run = runs.train(project, f"{folder.name}-step-{step}", settings)
            yield step, seconds, run.validations[0].success
            print(file=peer.stdin, flush=True)
