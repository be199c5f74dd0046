"""A step's groups, with the rewards and advantages that training gave their rollouts."""

from math import isclose
from statistics import fmean, pstdev

from rftkit.migration import credits_of
from rftkit.records import Credit, Json, Step
from rftkit.rewards.groups import FIRST_ROUND, in_first_round
from rftkit.rollouts.failures import count_failures
from rftkit.ui.alarms import alarms, unfinished_step
from rftkit.ui.conversation import card, conversation
from rftkit.ui.curves import step_summary
from rftkit.ui.interruptions import interrupted_by_step, with_interrupted
from rftkit.ui.runs import Count, NotFound, Run

_ROLLOUTS_A_PAGE = 128
_SIDE_BY_SIDE = 16


def step_page(run: Run, step: Count, page: Count = 0) -> Json:
    record = next((each for each in run.steps if each.step == step), None)
    if record:
        record = with_interrupted(record, interrupted_by_step(run, "train"))
        numbers = list(record.groups)
    else:
        consumed = {number for each in run.steps for number in each.groups}
        numbers = [number for number in run.queries.groups_begun(step) if number not in consumed]
        if not numbers and step != run.next_step:
            raise NotFound(f"{run.name} has no step {step}.")
    size = max(1, _ROLLOUTS_A_PAGE // run.config.get("train", {}).get("group_size", 8))
    shown = numbers[page * size :][:size]
    return {
        "step": step,
        "record": record and step_summary(record),
        "metric_rollouts": record and record.metric_rollouts,
        "alarms": alarms([record] if record else []),
        "rewards": record and _rewards(run, record),
        "so_far": None if record else count_failures(run.failed(unfinished_step(run, step))),
        "is_warming": run.is_warming,
        "groups": [_group(run, number, record) for number in shown],
        "pages": -(-len(numbers) // size),
    }


def _rewards(run: Run, step: Step) -> Json | None:
    """What a step's reward is the mean of: all its rollouts, or each group's first round."""
    every, first = [], 0
    for number in step.groups:
        attempts = run.queries.counted("train", group=number)
        credits = credits_of(step, attempts)
        every += [credit.reward for credit in credits.values()]
        first += sum(each.rollout.id in credits and in_first_round(each) for each in attempts)
    if not every or step.reward_mean is None:
        return None
    # A step does not record whether its groups were adaptive, and a resumed run may change that.
    is_of_all = isclose(fmean(every), step.reward_mean, abs_tol=1e-12)
    return {
        "count": len(every),
        "mean": fmean(every),
        "first_round": None if is_of_all else FIRST_ROUND,
        "counted": len(every) if is_of_all else first,
    }


def group_page(run: Run, group: Count, page: Count = 0) -> Json:
    step = run.consumer(group)
    shown = _group(run, group, step)
    pages = -(-len(shown["rollouts"]) // _SIDE_BY_SIDE)
    shown["rollouts"] = shown["rollouts"][page * _SIDE_BY_SIDE :][:_SIDE_BY_SIDE]
    for each in shown["rollouts"]:
        each["conversation"] = conversation(run.store.trajectory(each["id"]).turns)
    return {**shown, "pages": pages, "siblings": list(step.groups) if step else [group]}


def group_of(run: Run, number: int) -> Json:
    return _group(run, number, run.consumer(number))


def _group(run: Run, number: int, step: Step | None) -> Json:
    rollouts = list(run.store.rollouts(split="train", group=number))
    if not rollouts or not (slot := rollouts[-1].slot):
        raise NotFound(f"{run.name} has no group {number}.")
    trajectories = [run.queries.outline(rollout) for rollout in rollouts]
    rules = run.rules_of(step)
    # Those that have none were retried, or were stale after a restart.
    credits = credits_of(step, trajectories) if step else {}
    cards = [card(run, each, rules) | _shown(credits.get(each.rollout.id)) for each in trajectories]
    cards.sort(key=lambda each: ("reward" not in each, -each.get("reward", 0)))
    rewards = [credit.reward for credit in credits.values()]
    return {
        "number": number,
        "step": step.step if step else slot.step,
        "outcome": step.groups[number] if step else None,
        "task": run.task(rollouts[-1]),
        "mean": fmean(rewards) if rewards else None,
        "deviation": pstdev(rewards) if rewards else None,
        "rollouts": cards,
        "teacher": step and _teachers(run, number, step),
    }


def _teachers(run: Run, number: int, step: Step) -> Json | None:
    """The teacher's last attempt at the task of a group that this step asked it about."""
    attempts = (
        run.queries.counted("teacher", step.step, number) if "lessons" in step.metrics else []
    )
    if not attempts:
        return None
    return {"id": attempts[-1].rollout.id, "passed": run.passed(attempts[-1])}


def _shown(credit: Credit | None) -> Json:
    if credit is None:
        return {}
    name = "advantages" if isinstance(credit.advantage, list) else "advantage"
    return {"reward": credit.reward, name: credit.advantage}
