"""An update that sizes itself: the rule on a made-up model, and then on a real one."""

import math

import pytest
import torch
from safetensors.torch import load_file

from rftkit.backends.embedded.learning.sizing import movement, sized_update
from rftkit.backends.protocol import UpdateSize
from rftkit.records import Member, SupervisedBatch
from tests.support.backends import plain_logprobs, plain_peft, served, supervised_turns
from tests.support.tiny_models import save_model

TARGET = 0.05


class Line:
    """Weights that move along a line, and whose movement is `curve` of the distance."""

    def __init__(self, curve):
        self.distance, self.curve, self.rates = 0, curve, []

    def take_gradient(self):
        return self.measure()

    def step(self, learning_rate):
        self.rates.append(learning_rate)
        self.distance += learning_rate

    def measure(self):
        return self.curve(self.distance)

    def shrink(self, share):
        self.distance *= share


def size(rate, highest=1):
    return UpdateSize(rate, TARGET, passes=4, highest_rate=highest)


@pytest.mark.parametrize("rate", [0.02, 0.05, 0.2, 1, 50])
def test_rates_far_apart_end_near_the_target(rate):
    line = Line(lambda distance: distance**2)
    sized = sized_update(line, size(rate))
    assert 0.7 * TARGET <= sized.movement == line.measure() <= 2 * TARGET
    assert sized.learning_rate * sized.optimizer_steps == pytest.approx(line.distance)
    assert (sized.kept < 1) == (rate >= 1)


def test_a_batch_that_hardly_moves_the_model_cannot_drive_the_rate_up_for_ever():
    line = Line(lambda distance: 0)
    sized_update(line, size(0.001, highest=0.003))
    assert line.rates == [0.001, 0.002, 0.003, 0.003]


@pytest.mark.parametrize("far", [math.nan, math.inf, 10])
def test_an_update_that_no_shrinking_mends_is_undone(far):
    line = Line(lambda distance: far if distance else 0)
    sized = sized_update(line, size(0.1))
    assert (line.distance, sized.movement, sized.kept, len(line.rates)) == (0, 0, 0, 1)
    assert 0 < sized.learning_rate < 0.1


def test_movement_sees_a_sure_token_lose_its_hold_and_not_a_rare_one_grow():
    def moved(before, after):
        return movement(torch.tensor([before]).log(), torch.tensor([after]).log(), rollouts=1)

    assert moved(1.0, 1.0) == moved(0.3, 0.3) == 0
    assert moved(0.5, 0.8) == pytest.approx(0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2))
    assert moved(0.999, 0.8) > 0.2 > 0.01 > moved(1e-5, 1e-3)


def test_a_long_rollout_is_measured_a_piece_at_a_time():
    def moved(tokens):
        return movement(torch.full([tokens], -1.0), torch.full([tokens], -1.1), rollouts=1)

    assert moved(32) * 2 == pytest.approx(moved(64)) == pytest.approx(moved(6400))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


async def groups_of(server):
    return [
        [Member([await server.turn(prompt, key=f"{prompt}{n}")], n % 2) for n in range(4)]
        for prompt in "ab"
    ]


def weights(folder, step, file="adapter_model"):
    tensors = load_file(folder / "checkpoints" / f"{step:04d}" / f"{file}.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors.items())])


@pytest.mark.parametrize("rate", [0.0002, 0.02])
async def test_the_published_weights_have_moved_as_far_as_is_reported(model, tmp_path, rate):
    size = UpdateSize(rate, target=1e-4, passes=4)
    async with served(model, tmp_path) as server:
        groups = await groups_of(server)
        metrics = (await server.driver.train_steered(groups, (), size)).metrics
    turns = [member.turns[0] for group in groups for member in group]
    published = plain_peft(model, tmp_path / "checkpoints" / "0001")
    after = torch.cat([plain_logprobs(published, turn) for turn in turns]).detach()
    before = torch.tensor([logprob for turn in turns for logprob in turn.logprobs])
    assert movement(before, after, len(turns)) == pytest.approx(metrics["movement"], rel=0.02)
    assert 0 < metrics["movement"] <= 2 * size.target
    assert metrics["importance_ratio"] == pytest.approx(1, abs=1e-3)
    assert (metrics["kept"] < 1) == (rate == 0.02)


async def test_a_fixed_rate_takes_one_step_and_still_reports_its_movement(model, tmp_path):
    async with served(model, tmp_path) as server:
        update = await server.driver.train_steered(await groups_of(server), (), UpdateSize(0.01))
    assert update.metrics["movement"] > 0
    # Adam's first step moves a weight by at most the rate.
    assert (weights(tmp_path, 1) - weights(tmp_path, 0)).abs().max() == pytest.approx(0.01, 0.02)


async def test_a_lesson_alone_is_learned_as_in_a_warm_start(model, tmp_path):
    lesson = supervised_turns("What is two and two?")
    async with served(model, tmp_path / "lesson") as server:
        before = await server.driver.supervised_loss(lesson)
        update = await server.driver.train_steered([], [lesson], UpdateSize(0.01))
        assert await server.driver.supervised_loss(lesson) < before
    async with served(model, tmp_path / "warm") as server:
        warm = await server.driver.train_supervised([SupervisedBatch(lesson, 0.01)])
    assert warm.metrics["loss"] == pytest.approx(before, rel=1e-4)
    assert "importance_ratio" not in update.metrics
    assert update.metrics["gradient_norm"] == pytest.approx(warm.metrics["gradient_norm"], 1e-3)
    ours, theirs = (weights(tmp_path / name, 1, "optimizer") for name in ("lesson", "warm"))
    assert torch.allclose(ours, theirs, atol=1e-6)


async def test_a_lesson_beside_groups_leaves_the_check_of_the_sampler_alone(model, tmp_path):
    lesson = supervised_turns("What is two and two?")
    async with served(model, tmp_path) as server:
        before, groups = await server.driver.supervised_loss(lesson), await groups_of(server)
        update = await server.driver.train_steered(groups, [lesson], UpdateSize(0.003, 0.01, 4))
        assert await server.driver.supervised_loss(lesson) < before
    assert update.metrics["logprob_gap_max"] < 1e-3
    assert all(map(math.isfinite, update.metrics.values()))


async def test_going_back_serves_the_earlier_weights_with_their_optimiser(model, tmp_path):
    async with served(model, tmp_path) as server:
        await server.train(await groups_of(server))
        earlier = await server.turn("c", key="c")
        await server.train(await groups_of(server))
        server.policy = await server.driver.go_back(1)
        again = await server.turn("c", key="c", temperature=1)
        await server.train(await groups_of(server))
        server.policy = await server.driver.go_back(0)
    assert again.policy_step == 3
    assert again.prompt_token_ids == earlier.prompt_token_ids
    served_again = plain_logprobs(plain_peft(model, tmp_path / "checkpoints" / "0001"), again)
    assert again.logprobs == pytest.approx(served_again.tolist(), abs=1e-4)
    for file in ("adapter_model", "optimizer"):
        assert torch.equal(weights(tmp_path, 3, file), weights(tmp_path, 1, file))
    assert torch.equal(weights(tmp_path, 5), weights(tmp_path, 0))


async def test_a_sized_update_steps_as_far_in_each_direction_and_a_given_rate_does_not(
    model, tmp_path
):
    async def spread(name, size):
        async with served(model, tmp_path / name) as server:
            await server.driver.train_steered(await groups_of(server), (), size)
        adapter = load_file(tmp_path / name / "checkpoints/0001/adapter_model.safetensors")
        change = next(each for key, each in adapter.items() if "down_proj.lora_B" in key)
        lengths = torch.linalg.svdvals(change)
        return lengths.max() / lengths.min()

    assert (
        await spread("sized", UpdateSize(0.001, 1)) < 2 < await spread("given", UpdateSize(0.001))
    )


async def test_both_optimisers_go_on_after_a_restart_as_if_there_had_been_none(model, tmp_path):
    lesson, size = supervised_turns("What is two and two?"), UpdateSize(0.003, 0.01, passes=2)

    async def train_with_both(server):
        await server.driver.train_supervised([SupervisedBatch(lesson, 0.001)])
        await server.driver.train_steered([], [lesson], size)

    async with served(model, tmp_path / "whole") as server:
        await train_with_both(server)
        await train_with_both(server)
    for _ in range(2):
        async with served(model, tmp_path / "restarted") as server:
            await train_with_both(server)
    for file in ("adapter_model", "optimizer"):
        whole, restarted = (weights(tmp_path / name, 4, file) for name in ("whole", "restarted"))
        assert torch.equal(whole, restarted)
