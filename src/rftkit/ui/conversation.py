"""A rollout's turns as a conversation, and the places where its history split."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne

from rftkit.chat import formats
from rftkit.records import Json, Status, Trajectory, Turn
from rftkit.rewards.rules import RewardRules
from rftkit.store.sequences import continued
from rftkit.ui.runs import Run
from rftkit.ui.texts import calls_of, preview, title_of, words_of

# An agent with sub-agents goes back to a conversation that it left this many calls ago, at most.
_LOOK_BACK = 32


def card(run: Run, trajectory: Trajectory, rules: RewardRules | None = None) -> Json:
    """What is said of a rollout wherever it is listed."""
    rollout, turns = trajectory.rollout, trajectory.turns
    if row := run.row(rollout):
        prompt = title_of(row)
    else:
        prompt = preview(words_of(turns[0].request["messages"][-1])) if turns else ""
    counts = [count for _, count in map(tokens_in, turns) if count is not None]
    verdict = rollout.score_details or {}
    is_teachers = rollout.slot is not None and rollout.slot.split == "teacher"
    return {
        "id": rollout.id,
        "slot": rollout.slot,
        "status": rollout.status,
        "running": rollout.status is Status.PENDING and not run.abandoned,
        "settled": run.is_settled(rollout),
        "policy_step": rollout.policy_step,
        "failure": run.failure(trajectory, rules),
        "blame": run.blame(trajectory, rules),
        "rewards": rollout.rewards,
        "metrics": rollout.metrics,
        "score": rollout.score,
        "explanation": verdict.get("explanation"),
        "win": verdict.get("win"),
        "answered_by": trajectory.answered_by if rollout.answered_by or is_teachers else None,
        "passed": run.passed(trajectory),
        "turns": len(turns),
        "tokens": sum(counts) if len(counts) == len(turns) else None,
        "seconds": rollout.ended_at and rollout.ended_at - rollout.started_at,
        "prompt": prompt,
        "replies": [preview(words_of(turn.reply)) for turn in turns[:1] + turns[1:][-1:]],
    }


def tokens_in(turn: Turn) -> tuple[int | None, int | None]:
    """The prompt's and the reply's. An outside model has no ids, and may report no counts."""
    if turn.token_ids:
        return len(turn.prompt_token_ids), len(turn.token_ids)
    usage = turn.response.get("usage") or {}
    return usage.get("prompt_tokens"), usage.get("completion_tokens")


def texts_of(message: Json) -> list[str]:
    return [text for text in (message.get("reasoning"), words_of(message)) if text]


def conversation(turns: Sequence[Turn]) -> list[Json]:
    """Each turn with the messages that are new in it. `kept` counts those that came before."""
    shown: list[Json] = []
    histories: list[list[tuple[str, str]]] = []
    for index, (turn, joined) in enumerate(zip(turns, continued(turns), strict=True)):
        messages, reply = turn.request["messages"], turn.reply
        history = [_comparable(message) for message in messages]
        # Where training joins two turns, so does the page.
        earlier = range(max(0, index - _LOOK_BACK), index) if joined is None else [joined]
        kept, parent = max(((shared(history, histories[n]), n) for n in earlier), default=(0, -1))
        whole = kept > 0 and kept == len(histories[parent])
        histories.append([*history, _comparable(reply)])
        splits = index > 0 and joined is None
        tools = turn.request.get("tools") or []
        shown.append(
            {
                "messages": [part for message in messages[kept:] for part in _parts(message)],
                "tools": [] if kept and tools == turns[parent].request.get("tools") else tools,
                "reply": _parts(reply)[0],
                "malformed": formats.has_malformed_call(reply),
                "finish_reason": turn.finish_reason,
                "tokens": tokens_in(turn)[1],
                "route": turn.response.get("route"),
                "seconds": turn.ended_at - turn.started_at,
                "kept": kept,
                "parent": parent + 1 if kept else None,
                "split": _why_split(turns[parent], kept, whole) if splits else None,
            }
        )
    return shown


def shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common beginning."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def _why_split(parent: Turn, kept: int, whole: bool) -> str | None:
    if not whole:
        return "rewritten" if kept else "new"
    return "retokenised" if parent.prompt_token_ids else None


def _comparable(message: Json) -> tuple[str, str]:
    """The same for a reply and for its echo in a later request, with native tools or not."""
    return message["role"], formats.tools_in_prompt([message], None)[0]["content"].strip()


def _parts(message: Json) -> list[Json]:
    """One message, or the several tool results that were written into it as text."""
    texts, text = formats.split_results(message)
    results: list[Json] = [{"role": "tool", "text": each, "calls": []} for each in texts]
    if results and not text:
        return results
    rest = {"role": message["role"], "text": text, "reasoning": message.get("reasoning")}
    return [*results, {**rest, "calls": calls_of(message)}]
