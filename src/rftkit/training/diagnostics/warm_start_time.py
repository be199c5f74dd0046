"""Estimates a warm start's time, from a few of the teacher's tasks and a few transcripts."""

import math
import time
from itertools import batched
from statistics import fmean

from rftkit.config.schema import Config
from rftkit.records import SupervisedBatch, Task
from rftkit.rollouts.services import Services
from rftkit.runtime.model.outside_model import ROLLOUTS_AT_ONCE
from rftkit.store import Store
from rftkit.training.teacher.budget import first_tasks
from rftkit.training.warm_start.plan import FIXED_EPOCHS
from rftkit.training.warm_start.stage import plan_for
from rftkit.transcripts.saved import TRAINED_FILE, load_transcripts

_TIMED_TRANSCRIPTS = 8


async def warm_start_seconds(
    config: Config, tasks: list[Task], store: Store, services: Services
) -> float:
    """`store` holds a trial's warm start, which has been gathered. The run has `tasks` to train."""
    settings, record = config.warm_start, store.run()
    assert settings is not None
    count, teaching = record["warm_start"]["transcripts"], 0.0
    if trial := record.get("teacher"):
        to_teach = len(first_tasks(config, tasks, services.backend.capabilities))
        count += round(trial["passed"] * (to_teach / trial["tasks"] - 1))
        taught = store.rollouts(split="teacher")
        each = fmean((r.ended_at or r.started_at) - r.started_at for r in taught)
        teaching = each * math.ceil(to_teach / min(ROLLOUTS_AT_ONCE, config.agent.concurrency))

    gathered = load_transcripts(store.run_dir / TRAINED_FILE)
    timed = gathered[:: math.ceil(len(gathered) / _TIMED_TRANSCRIPTS)]
    usual = settings.model_copy(update={"epochs": settings.epochs or FIXED_EPOCHS})
    steps = plan_for(count, usual, config, services).steps()
    plan = [batch for step in steps for batch in step.batches]
    started, batches = time.perf_counter(), []
    for some in batched(timed, len(plan[0].transcripts)):
        turns = []
        for transcript in some:
            turns += await services.runtime.supervised_turns(transcript, services.policy.model)
        batches.append(SupervisedBatch(turns, plan[0].learning_rate))
    await services.backend.train_supervised(batches)
    each = (time.perf_counter() - started) / len(timed)
    return teaching + each * sum(len(batch.transcripts) for batch in plan)
