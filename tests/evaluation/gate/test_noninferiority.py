"""The gate's decision. `pytest -s` prints how often each simulated model passes."""

import math

import numpy as np
import pytest
from scipy.stats import binomtest

from rftkit.evaluation.gate.noninferiority import decide

SIMULATIONS, MARGIN = 1000, 0.05


def independent(dice, tasks, loss):
    return (dice.random(tasks) < 0.8 - loss) * 1.0 - (dice.random(tasks) < 0.8)


def alike(dice, tasks, loss):
    """Both models solve the easy tasks and fail the hard ones, and differ on a tenth."""
    return dice.choice([-1.0, 0.0, 1.0], tasks, p=[0.05 + loss / 2, 0.9, 0.05 - loss / 2])


def flawless(dice, tasks, loss):
    """Production never fails, so a small sample often shows no difference at all."""
    return -1.0 * (dice.random(tasks) < loss)


def continuous(dice, tasks, loss):
    tuned, production = (dice.beta(10 * mean, 10 - 10 * mean, tasks) for mean in (0.7 - loss, 0.7))
    return tuned - production


def collapsing(dice, tasks, loss):
    """Continuous rewards near 0.9, of which the tuned model now and then loses all."""
    tuned, production = dice.uniform(0.85, 0.95, (2, tasks))
    return tuned * (dice.random(tasks) >= loss / 0.9) - production


@pytest.mark.parametrize("tasks", [30, 100, 500])
@pytest.mark.parametrize(
    "draw",
    [
        flawless,
        continuous,
        *(pytest.param(each, marks=pytest.mark.full) for each in (independent, alike, collapsing)),
    ],
)
def test_a_model_that_is_worse_by_the_margin_passes_at_most_one_time_in_twenty(draw, tasks):
    dice = np.random.default_rng(0)

    def passes(loss):
        verdicts = (decide(draw(dice, tasks, loss), 1, MARGIN).verdict for _ in range(SIMULATIONS))
        return list(verdicts).count("pass") / SIMULATIONS

    worse, equal = passes(MARGIN), passes(0)
    print(f"\n{draw.__name__}, {tasks} tasks: worse {worse:.1%}, equal {equal:.1%}")
    assert worse <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / SIMULATIONS)
    assert equal > 0.5 or tasks < 500


@pytest.mark.parametrize("losses", [0, 1, 7, 39])
def test_on_two_values_the_bound_is_clopper_and_pearsons(losses):
    exact = binomtest(losses, 40, alternative="less").proportion_ci().high
    assert decide([-1] * losses + [0] * (40 - losses), 1, 0).difference.low == pytest.approx(-exact)


def test_it_says_how_many_more_tasks_would_decide():
    assert decide([0] * 30, 1, MARGIN).more_tasks == 29
    assert [decide([0] * count, 1, MARGIN).verdict for count in (58, 59)] == ["undecided", "pass"]
    assert decide([-1] + [0] * 19, 1, MARGIN).more_tasks is None
    assert decide([-1] * 10, 1, MARGIN).verdict == "fail"
    assert decide([-1], 1, MARGIN).verdict == decide([1], 1, MARGIN).verdict == "undecided"
