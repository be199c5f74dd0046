"""One rollout, and one of its turns, down to the tokens."""

from typing import TYPE_CHECKING

from rftkit.records import Json, Trajectory, Turn
from rftkit.ui.conversation import card, conversation, shared, tokens_in
from rftkit.ui.groups import group_of
from rftkit.ui.runs import Count, NotFound, Run
from rftkit.ui.tokens import find_tokenizer, pieces, text_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Later turns are shaded on their own pages.
_SHADED_TOKENS = 10_000


def rollout_page(run: Run, id: str) -> Json:
    trajectory = run.store.trajectory(run.rollout(id).id)
    tokenizer, shown = _tokenizer(run, trajectory), conversation(trajectory.turns)
    room = _SHADED_TOKENS
    for turn, each in zip(trajectory.turns, shown, strict=True):
        room -= len(turn.token_ids)
        each["sampled"] = _sampled(turn, tokenizer) if room >= 0 else None
    return {**_about(run, trajectory), "conversation": shown, "has_tokenizer": bool(tokenizer)}


def turn_page(run: Run, id: str, turn: Count) -> Json:
    trajectory = run.store.trajectory(run.rollout(id).id)
    if not 1 <= turn <= len(trajectory.turns):
        raise NotFound(f"Rollout {id} has no turn {turn}.")
    record, tokenizer = trajectory.turns[turn - 1], _tokenizer(run, trajectory)
    shown, prompt = conversation(trajectory.turns[:turn])[-1], record.prompt_token_ids
    before = []
    if shown["parent"]:
        parent = trajectory.turns[shown["parent"] - 1]
        before = [*parent.prompt_token_ids, *parent.token_ids]
    same = shared(prompt, before)
    parts = {"same": prompt[:same], "new": prompt[same:], "dropped": before[same:]}
    return {
        **_about(run, trajectory),
        "has_tokenizer": bool(tokenizer),
        "turn": {**shown, "number": turn, "sampled": _sampled(record, tokenizer)},
        "policy_step": record.policy_step,
        "prompt_tokens": tokens_in(record)[0],
        "same_tokens": same,
        "seen": {
            name: text_of(tokenizer, ids) if tokenizer else "".join(f"{id_} " for id_ in ids)
            for name, ids in parts.items()
        },
        "request": record.request,
        "response": record.response,
    }


def _about(run: Run, trajectory: Trajectory) -> Json:
    rollout = trajectory.rollout
    about = {**card(run, trajectory), "task": run.task(rollout)}
    if not rollout.slot or rollout.slot.split != "train":
        return about
    group = group_of(run, rollout.slot.group)
    siblings = [each["id"] for each in group["rollouts"]]
    own: Json = group["rollouts"][siblings.index(rollout.id)]
    return about | own | {"siblings": siblings, "step": group["step"], "outcome": group["outcome"]}


def _tokenizer(run: Run, trajectory: Trajectory) -> "Tokenizer | None":
    served = trajectory.turns[0].request.get("model") if trajectory.turns else None
    return find_tokenizer(run.store.run_dir, run.config.get("model") or served or "")


def _sampled(turn: Turn, tokenizer: "Tokenizer | None") -> Json:
    texts = pieces(tokenizer, turn.token_ids) if tokenizer else None
    return {"ids": turn.token_ids, "logprobs": turn.logprobs, "texts": texts}
