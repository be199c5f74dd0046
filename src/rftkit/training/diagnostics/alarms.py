"""The alarms that say why a run is not learning.

Each check in `_CHECKS` reads a step's `Health`, and stays quiet on a run that masters its task.
Training, `rftkit check` and the dashboard show what it yields. docs/troubleshooting.md lists codes.
"""

from collections.abc import Iterator
from statistics import fmean

from rftkit.backends.agreement import disagree
from rftkit.chat import formats
from rftkit.evaluation.scoring import needs_judge
from rftkit.records import Alarm, Group, Turn
from rftkit.rewards.success import ask_for_threshold, doubt_about_success, reaches
from rftkit.training.diagnostics.health import FEWEST_FAULTS, MOSTLY, WORSE_BY, Health

_QUIET_STEPS = 10
_ENTROPY_LEFT = 0.2


def all_alarms(health: Health) -> list[Alarm]:
    return [alarm for check in _CHECKS for alarm in check(health)]


def new_alarms(health: Health) -> list[Alarm]:
    """Those that were not raised in the last ten steps, or whose rate has got worse since."""

    def is_new(code: str) -> bool:
        for step in reversed(health.earlier[-_QUIET_STEPS:]):
            if any(alarm.code == code for alarm in step.alarms):
                share = health.shares.get(code)
                return share is not None and share.rate >= step.metrics.get(code, 0) + WORSE_BY
        return True

    return [alarm for alarm in all_alarms(health) if is_new(alarm.code)]


def _flat_groups(health: Health) -> Iterator[Alarm]:
    """Groups with equal rewards, which teach nothing: GRPO learns only from differences."""
    batch, flat, config = health.batch, health.batch.flat, health.config
    judged = needs_judge((each for group in flat for each in group.scored), config.rules)
    finished = (group for group in flat if not (judged or group.misses))
    threshold = health.threshold
    solved = sum(
        threshold is not None and reaches(min(each.rewards.values()), threshold)
        for each in finished
    )
    stuck = len(flat) - solved
    parts = [f"Always solved: {solved} of {len(flat)} tasks. Add harder ones."] * bool(solved)
    if judged and config.judge:
        parts.append("The judge tells no rollout from another. Give it a sharper judge.rubric.")
    elif stuck and threshold is None:
        parts.append(
            ask_for_threshold(health.rewards_seen, "whether they are too easy or too hard")
        )
    elif stuck:
        parts.append(
            f"Never solved: {stuck} of {len(flat)} tasks. Give partial credit, "
            "add easier tasks, or raise train.group_size."
        )
        doubt = doubt_about_success(config.eval.success_threshold, batch.rewards)
        if doubt:
            parts.append(doubt)
        if stuck == len(batch.groups) and not config.warm_start:
            parts.append(
                "A model that never succeeds needs a [warm_start] from transcripts or a teacher "
                "model: see docs/warm-start.md."
            )
    if stuck and all(map(_replies_alike, flat)):
        parts.append("Each task's replies are all the same, so raise sampling.temperature.")
    advice, total = " ".join(parts), len(batch.groups)
    if flat and not (batch.comparisons or health.lessons):
        text = f"each task's rollouts got equal rewards. {advice}"
        headline = "No group has signal, so no update was made"
        yield Alarm("no_signal", 1, text, headline, blocking=True)
    elif stuck - health.lessons >= max(FEWEST_FAULTS, MOSTLY * total):
        text = f"{len(flat)} of {total} teach nothing. {advice}"
        yield Alarm("flat_groups", len(flat), text, "Most groups are flat")


def _replies_alike(group: Group) -> bool:
    return len({tuple(t.turns[0].token_ids) for t in group.trajectories if t.turns}) == 1


def _rate_alarm(
    health: Health, metric: str, headline: str, text: str, blocking: bool = False
) -> Iterator[Alarm]:
    """The alarm for one of `Health.shares`, if it is due. Its code is the metric's name."""
    if extent := health.if_alarming(metric):
        count = len(health.shares[metric].faulty)
        yield Alarm(metric, count, f"{extent} {text}", headline, blocking)


def _truncation(health: Health) -> Iterator[Alarm]:
    return _rate_alarm(
        health,
        "truncated_rate",
        "Replies are cut off",
        f"ran out of tokens. Raise sampling.max_tokens, now {health.config.sampling.max_tokens}, "
        "and any lower limit in the agent, or ask for shorter replies.",
        # While the rewards still differ, the model can learn to be brief.
        blocking=not health.batch.comparisons,
    )


def _unfinished_thinking(health: Health) -> Iterator[Alarm]:
    turns = health.batch.turns
    cut = (turn.reply for turn in turns if turn.finish_reason == "length")
    if count := sum(
        bool(r.get("reasoning")) and not (r["content"] or "tool_calls" in r) for r in cut
    ):
        text = (
            f"{count} of {len(turns)} ran out of tokens before their answer began. Turn thinking "
            "off with model_options.chat_template_kwargs = { enable_thinking = false }, or for "
            'gpt-oss down with { reasoning_effort = "low" }. To keep it, raise '
            f"sampling.max_tokens, now {health.config.sampling.max_tokens}."
        )
        blocking = count > MOSTLY * len(turns)
        yield Alarm("unfinished_thinking", count, text, "Replies end while thinking", blocking)


def _malformed_calls(health: Health) -> Iterator[Alarm]:
    broken = health.shares["malformed_rate"]
    advice = (
        "Check that a broken call earns less than a sound one, or set a low train.learning_rate. "
        "The checkpoint that validated best is kept."
        if health.earlier
        else "Show a sound call in the prompt, and give a broken one the lower reward."
    )
    text = f"cannot be run, such as {broken.examples()}. {advice}"
    blocking = broken.rate > MOSTLY
    return _rate_alarm(health, "malformed_rate", "Tool calls are malformed", text, blocking)


def _tool_errors(health: Health) -> Iterator[Alarm]:
    """Tools that raise. Frameworks hand that to the model, so it looks like a low reward."""
    errors = health.shares["tool_error_rate"]
    return _rate_alarm(
        health,
        "tool_error_rate",
        "Tools are failing",
        f"of their results are errors, such as {errors.examples()}. These rollouts are scored as "
        "usual. If the fault is a tool's or its server's, and not the model's, call "
        "rftkit.environment_failed() where the agent sees it.",
        blocking=errors.rate > MOSTLY and not health.batch.comparisons,
    )


def _timeouts(health: Health) -> Iterator[Alarm]:
    return _rate_alarm(
        health,
        "timeout_rate",
        "Rollouts are timing out",
        f"ran past agent.timeout, now {health.config.agent.timeout:g} seconds. They are not "
        "scored, so a model that never finishes is not corrected. If it goes round in circles, "
        "limit its turns in the agent and give that a low reward. If the load is too high, "
        "lower agent.concurrency or raise agent.timeout.",
    )


def _misses(health: Health) -> Iterator[Alarm]:
    """The first step's misses have a warning of their own, so only a later rate is news."""
    if health.earlier:
        yield from _rate_alarm(
            health,
            "miss_rate",
            "More rollouts are missing",
            f"ended in a miss, such as {health.shares['miss_rate'].examples()}. A miss gives no "
            "metrics, so the agent's means leave these out. Check that a miss earns less than a "
            "wrong answer (agent.error_reward), or set a low train.learning_rate.",
        )


def _unused_tools(health: Health) -> Iterator[Alarm]:
    turns, calls = health.batch.turns, health.shares["malformed_rate"].total
    offered = sum(map(_offers_tools, turns))
    messages = (message for turn in turns for message in turn.request["messages"])
    if not offered and any(formats.split_results(each)[0] for each in messages):
        text = (
            "the agent sends tool results, but no request lists any tool. Pass `tools` with each "
            "model call."
        )
        yield Alarm("tools_unseen", 1, text, "The model never sees the tools", blocking=not calls)
    called_before = any("malformed_rate" in step.metrics for step in health.earlier[-1:])
    if offered >= 8 and not calls and (called_before or not health.earlier):
        text = (
            f"{offered} requests offered some. If the task needs them, show a call in the prompt "
            "and reward it, or begin with a [warm_start]."
        )
        yield Alarm("tools_unused", offered, text, "No reply calls a tool")


def _offers_tools(turn: Turn) -> bool:
    """Whether a request lists tools, in its own field or written into its system message."""
    first = turn.request["messages"][0]
    return bool(turn.request.get("tools")) or formats.lists_tools(first)


def logprob_mismatch(health: Health) -> Iterator[Alarm]:
    """The sampler and the learner give the same tokens different logprobs."""
    update = health.update
    # Tokens that older weights sampled are expected to score differently.
    if any(turn.policy_step != update.policy.step - 1 for turn in health.batch.turns):
        return
    gap, ratio = update.metrics.get("logprob_gap_max", 0), update.metrics.get("importance_ratio", 1)
    if disagree(update.metrics, update.trained_tokens):
        text = (
            f"on the same weights, a token's logprobs differ by up to {gap:.2f}, and the mean "
            f"importance ratio is {ratio:.2f}, not 1. Give both the same model, adapter and "
            "precision (backend.dtype), and leave sampling.temperature and sampling.top_p at 1."
        )
        headline = "The sampler and the learner disagree"
        yield Alarm("logprob_mismatch", 1, text, headline, blocking=True)


def _entropy_collapse(health: Health) -> Iterator[Alarm]:
    """Falling entropy with a stalled reward. A model that masters its task grows certain too."""
    entropy = health.update.metrics.get("entropy")
    first = [step.metrics["entropy"] for step in health.earlier if "entropy" in step.metrics][:3]
    if entropy is None or not first or entropy >= _ENTROPY_LEFT * max(first):
        return
    rewards = health.batch.rewards
    threshold = health.threshold
    may_be_solved = threshold is None or fmean(reaches(each, threshold) for each in rewards) >= 0.5
    means = [step.reward_mean for step in health.earlier if step.reward_mean is not None]
    rising = fmean([*means[-2:], fmean(rewards)]) > fmean(means[-5:-2] or means) + 1e-9
    if not (may_be_solved or rising):
        text = (
            f"it fell from {max(first):.2f} to {entropy:.2f} and the reward has stopped rising, so "
            "the model no longer explores. Set a low train.learning_rate or raise "
            "sampling.temperature."
        )
        yield Alarm("entropy_collapse", 1, text, "Entropy is collapsing", blocking=True)


_CHECKS = (
    _flat_groups,
    _truncation,
    _unfinished_thinking,
    _malformed_calls,
    _tool_errors,
    _timeouts,
    _misses,
    _unused_tools,
    logprob_mismatch,
    _entropy_collapse,
)
