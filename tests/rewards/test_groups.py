"""The pure functions between rollouts and what is trained, on examples worked out by hand."""

import itertools

import pytest

from rftkit.evaluation.scoring import Outcome, floor_of, needs_judge, outcomes_of
from rftkit.records import Blame, Cause, Failure, RolloutRecord, Status, Trajectory, Turn
from rftkit.rewards.advantages import advantages
from rftkit.rewards.groups import score_group
from rftkit.rewards.rules import RewardRules

PLAIN, PER_TURN = RewardRules(), RewardRules(per_turn=True)
_ids = map(str, itertools.count())


def rollout(*rewards, turns=1, cause=None, error="It failed.", score=None):
    status = Status.FAILED if cause else Status.REWARD_RECEIVED
    failure = cause and Failure(cause, error)
    record = RolloutRecord(next(_ids), None, 0, status, list(rewards), failure, False, 0, 1, score)
    return Trajectory(record, [Turn({}, {}, [], [n], [], 0, 0, 0) for n in range(turns)])


def compared(group):
    return [[member.reward for member in members] for members in group.comparisons]


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 1], [-1, 1]),
        ([10, 30], [-1, 1]),
        ([1, 0, 0, 0], [3**0.5, *[-(3**-0.5)] * 3]),
        ([0.1, 0.1, 0.1], [0, 0, 0]),
        ([7], [0]),
        ([], []),
    ],
)
def test_an_advantage_is_a_standard_score(rewards, expected):
    assert advantages(rewards) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("rules", "trajectory", "expected"),
    [
        (PLAIN, rollout(1, 2, 4, turns=2), [7, 7]),
        (PER_TURN, rollout(1, 2, 4, turns=3), [7, 6, 4]),
        (PER_TURN, rollout(5, turns=2), [5, 5]),
        (RewardRules(judge_weight=0.25), rollout(4, score=1), [3.25]),
        (RewardRules(judge_weight=0.25), rollout(score=0.5), [0.5]),
        (RewardRules(judge_weight=0.25), rollout(4), None),
        (RewardRules(judge_weight=0.5, per_turn=True), rollout(2, 4, turns=2, score=1), [3.5, 2.5]),
        (PLAIN, rollout(1, cause=Cause.TIMEOUT), None),
    ],
)
def test_returns(rules, trajectory, expected):
    assert rules.earned(trajectory) == expected


@pytest.mark.parametrize(
    ("rules", "trajectory", "cause", "blame"),
    [
        (PLAIN, rollout(1, turns=0), Cause.NO_MODEL_CALL, Blame.OTHER),
        (PLAIN, rollout(), Cause.NO_REWARD, Blame.OTHER),
        (PLAIN, rollout(1e31), Cause.INVALID_REWARD, Blame.OTHER),
        (PER_TURN, rollout(1, 1, turns=3), Cause.INVALID_REWARD, Blame.OTHER),
        (PLAIN, rollout(cause=Cause.OUT_OF_TOKENS), Cause.OUT_OF_TOKENS, Blame.MISS),
        (PLAIN, rollout(cause=Cause.AGENT_ERROR), Cause.AGENT_ERROR, Blame.MISS),
        (PLAIN, rollout(cause=Cause.AGENT_ERROR, turns=0), Cause.AGENT_ERROR, Blame.OTHER),
        (RewardRules(on_error="retry"), rollout(cause=Cause.AGENT_ERROR), "agent_error", "other"),
        (PLAIN, rollout(1, cause=Cause.TIMEOUT), Cause.TIMEOUT, Blame.ENVIRONMENT),
    ],
)
def test_cause_and_blame(rules, trajectory, cause, blame):
    assert (rules.failure(trajectory).cause, rules.blame(trajectory)) == (cause, blame)


@pytest.mark.parametrize(
    ("error_reward", "earned", "expected"),
    [(None, [0.5, 1], 0), (None, [-2, 1], -2), (-5, [-2, 1], -5), (0.7, [0.5, 1], 0.5)],
)
def test_a_miss_gets_no_more_than_any_other(error_reward, earned, expected):
    assert RewardRules(error_reward=error_reward).miss_reward(earned) == expected


def test_a_group_scores_its_miss_and_leaves_out_its_outage():
    good, bad = rollout(1), rollout(-1)
    miss, outage = rollout(cause=Cause.OUT_OF_TOKENS), rollout(cause=Cause.UPSTREAM_ERROR)
    group = score_group(3, [good, outage, miss, bad], PLAIN)
    assert (group.number, group.outcome, compared(group)) == (3, "trained", [[1, -1, -1]])
    assert (group.scored, group.misses) == ([good, miss, bad], {miss.rollout.id})


def test_per_turn_compares_each_turn_that_has_something_to_teach():
    rollouts = [rollout(1, 2, 5, turns=3), rollout(0, 7, turns=2)]
    assert compared(score_group(0, rollouts, PER_TURN)) == [[8, 7]]


@pytest.mark.parametrize(
    ("rollouts", "outcome"),
    [
        ([rollout(0.1, 0.2), rollout(0.3)], "flat"),
        ([rollout(0), rollout(1e-9)], "trained"),
        ([rollout(1), rollout(cause=Cause.TIMEOUT)], "failed"),
        ([], "failed"),
    ],
)
def test_outcome(rollouts, outcome):
    assert score_group(0, rollouts, PLAIN).outcome == outcome


def test_validation_goes_by_the_agents_reward_and_a_miss_never_passes():
    samples = {
        "good": rollout(1, score=0),
        "bad": rollout(-3, score=1),
        "miss": rollout(cause=Cause.CONTEXT_OVERFLOW),
        "outage": rollout(cause=Cause.WORKER_DIED),
    }
    rules = RewardRules(judge_weight=0.5)
    floor = floor_of(samples.values(), rules)
    assert outcomes_of(samples, floor, rules, threshold=-3) == {
        "good": Outcome(1, True),
        "bad": Outcome(-3, True),
        "miss": Outcome(-3, False),
    }
    assert not needs_judge(samples.values(), rules)
    assert needs_judge([rollout(), samples["miss"]], rules)
