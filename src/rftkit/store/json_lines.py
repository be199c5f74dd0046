"""A run's rollouts as lines of JSON."""

import json
from collections.abc import Iterator
from functools import partial

import msgspec

from rftkit.records import Json, RolloutRecord, Status, Trajectory
from rftkit.store.store import Store
from rftkit.store.turns import encode


def rollout_lines(store: Store) -> Iterator[bytes]:
    """A line for each rollout. Only one rollout is in memory at a time."""
    for rollout in store.rollouts():
        yield rollout_line(store, store.trajectory(rollout.id))


def rollout_line(store: Store, trajectory: Trajectory, with_task: bool = True) -> bytes:
    rollout, slot, failure = trajectory.rollout, trajectory.rollout.slot, trajectory.rollout.failure
    return _line(
        {
            "id": rollout.id,
            "task": _task_row(store, rollout) if with_task else None,
            **_place(rollout),
            "answered_by": trajectory.answered_by,
            "index": slot and slot.index,
            "rewards": rollout.rewards,
            "metrics": rollout.metrics,
            "score": rollout.score,
            "score_details": rollout.score_details,
            "cause": failure and failure.cause.value,
            "error": failure and failure.error,
            "started_at": rollout.started_at,
            "ended_at": rollout.ended_at,
            "turns": trajectory.turns,
        }
    )


def transition_lines(store: Store) -> Iterator[bytes]:
    """A line for each turn, in token ids."""
    for listed in store.rollouts():
        trajectory = store.trajectory(listed.id)
        rollout, turns = trajectory.rollout, trajectory.turns
        rewards = _turn_rewards(rollout, len(turns))
        for index, turn in enumerate(turns):
            yield _line(
                {
                    "rollout_id": rollout.id,
                    "turn": index,
                    **_place(rollout),
                    "policy_step": turn.policy_step,
                    "prompt_token_ids": turn.prompt_token_ids,
                    "token_ids": turn.token_ids,
                    "logprobs": turn.logprobs,
                    "reward": rewards and rewards[index],
                    "score": rollout.score,
                    "done": index == len(turns) - 1 and rollout.status is not Status.PENDING,
                }
            )


def _turn_rewards(rollout: RolloutRecord, turns: int) -> list[float] | None:
    """Rewards that add up to the rollout's. A failure is not a zero, so it has none."""
    if rollout.status is not Status.REWARD_RECEIVED or not rollout.rewards:
        return None
    if len(rollout.rewards) == turns:
        return rollout.rewards
    return [0.0] * (turns - 1) + [sum(rollout.rewards)]


def _place(rollout: RolloutRecord) -> Json:
    slot = rollout.slot
    return {
        "task_id": slot and slot.task_id,
        "split": slot and slot.split,
        "step": slot and slot.step,
        "group": slot and slot.group,
        "status": rollout.status.value,
        "trained": rollout.consumed,
    }


def _task_row(store: Store, rollout: RolloutRecord) -> Json | None:
    try:
        return store.task(rollout.slot.task_id).row if rollout.slot else None
    except KeyError:
        return None


def _line(record: Json) -> bytes:
    try:
        return encode(record) + b"\n"
    except UnicodeEncodeError:
        # A task may hold half of a surrogate pair, which JSON can carry only as an escape.
        return (
            json.dumps(record, default=partial(msgspec.to_builtins, enc_hook=list)).encode() + b"\n"
        )
