"""The two laws of blame, for any rewards, under both kinds of advantage and with a judge."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from rftkit.evaluation.scoring import floor_of, outcomes_of
from rftkit.records import Blame, Cause, Failure, RolloutRecord, Status, Trajectory, Turn
from rftkit.rewards.groups import score_group
from rftkit.rewards.rules import RewardRules

MISSES = (Cause.AGENT_ERROR, Cause.OUT_OF_TOKENS, Cause.CONTEXT_OVERFLOW)
OUTAGES = (
    *(Cause.ENVIRONMENT_ERROR, Cause.TIMEOUT, Cause.DISPATCH_ERROR),
    *(Cause.UPSTREAM_ERROR, Cause.CANCELLED, Cause.INTERRUPTED),
)

seeded = settings(max_examples=300, deadline=None, derandomize=True)
numbers = st.floats(-1e9, 1e9) | st.sampled_from([0.0, 1.0, -1.0])
rules = st.builds(
    RewardRules,
    per_turn=st.booleans(),
    error_reward=st.none() | numbers,
    judge_weight=st.none() | st.floats(0, 1),
)


@st.composite
def rollouts(draw, causes):
    """A failed one may hold rewards and a score too, which must count for nothing."""
    turns, cause = draw(st.integers(1, 4)), draw(st.sampled_from(causes))
    size = draw(st.sampled_from([1, turns]))
    rollout = RolloutRecord(
        id=str(draw(st.uuids())),
        slot=None,
        policy_step=0,
        status=Status.FAILED if cause else Status.REWARD_RECEIVED,
        rewards=draw(st.lists(numbers, min_size=size, max_size=size)),
        failure=cause and Failure(cause, "It failed."),
        consumed=False,
        started_at=0,
        ended_at=1,
        score=draw(st.floats(0, 1)),
    )
    request = {"of": rollout.id}
    return Trajectory(rollout, [Turn(request, {}, [], [n], [], 0, 0, 0) for n in range(turns)])


def by_id(group):
    return {each.rollout.id: each for each in group}


groups = st.lists(rollouts([None, None, *MISSES]), min_size=1, max_size=6)


@seeded
@given(groups, rules)
def test_a_miss_never_ranks_above_a_rollout_that_finished(group, rules):
    missed = {each.rollout.id for each in group if each.rollout.failure}
    scored, floor = score_group(0, group, rules), floor_of(group, rules)
    assert scored.misses == missed

    trained = [[(m.turns[0].request["of"], m.reward) for m in each] for each in scored.comparisons]
    validated = [
        (id_, each.reward) for id_, each in outcomes_of(by_id(group), floor, rules, 1).items()
    ]
    for ranking in (*trained, scored.rewards.items(), validated):
        finished = [reward for id_, reward in ranking if id_ not in missed]
        expected = min([rules.error_reward or 0, *finished])
        assert all(reward == expected for id_, reward in ranking if id_ in missed)
    assert len(scored.rewards) == len(group)


@seeded
@given(groups, rules, rollouts(OUTAGES), st.integers(0, 6))
def test_an_environment_failure_changes_no_other_rollouts_score(group, rules, outage, at):
    with_outage = [*group[:at], outage, *group[at:]]
    assert rules.blame(outage) is Blame.ENVIRONMENT
    without = replace(score_group(0, with_outage, rules), trajectories=group)
    assert without == score_group(0, group, rules)
    assert floor_of(with_outage, rules) == floor_of(group, rules)
    assert outcomes_of(by_id([outage]), 0, rules, 1) == {}
