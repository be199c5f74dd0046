"""Our records as ART's trajectories.

ART decides which turns form one sequence by comparing their messages, and runs the chat template
over histories that the agent rewrote, which many templates refuse. Only token ids say what the
model really saw. So each exchange gets a plain history that follows the ids: it continues an
earlier turn's history only when its prompt continues that turn's tokens.
"""

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

import art
from art.trajectories import ChatCompletionsExchange, TrajectoryExchanges
from openai.types.chat import ChatCompletion

from rftkit.store import Json, Turn
from rftkit.store.groups import Group


def to_art(group: Group) -> art.TrajectoryGroup:
    return art.TrajectoryGroup(
        [
            art.Trajectory(
                exchanges=TrajectoryExchanges(chat_completions=_exchanges(member.turns)),
                reward=member.reward,
            )
            for member in group
        ]
    )


def _exchanges(turns: Sequence[Turn]) -> list[ChatCompletionsExchange]:
    exchanges = []
    # The ids and history of each sequence so far. One that two turns continue goes to the first.
    sequences: list[tuple[list[int], list[Json]]] = []
    for index, turn in enumerate(turns):
        prompt = turn.prompt_token_ids
        continued = [n for n, (ids, _) in enumerate(sequences) if prompt[: len(ids)] == ids]
        history = sequences.pop(continued[-1])[1] if continued else []
        messages = [*history, {"role": "user", "content": f"prompt {index}"}]
        reply = {"role": "assistant", "content": f"reply {index}"}
        if _ended_itself(turn):
            sequences.append((prompt + turn.token_ids, [*messages, reply]))
        request: Any = {**turn.request, "messages": messages}
        # ART orders turns by time, and the clock may have been set back between two of them.
        moment = datetime.fromtimestamp(turns[0].started_at + index, timezone.utc)
        exchanges.append(
            ChatCompletionsExchange(
                request=request, response=_response(turn, reply), start_time=moment, end_time=moment
            )
        )
    return exchanges


def _ended_itself(turn: Turn) -> bool:
    """ART would use the template to invent an ending for a reply that was cut short."""
    return turn.response["choices"][0]["finish_reason"] != "length" and not turn.request.get("stop")


def _response(turn: Turn, message: Json) -> ChatCompletion:
    scored = zip(turn.token_ids, turn.logprobs, strict=True)
    logprobs = [{"token": f"token_id:{t}", "logprob": p, "top_logprobs": []} for t, p in scored]
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "stop",
        "token_ids": turn.token_ids,
        "logprobs": {"content": logprobs},
    }
    return ChatCompletion.model_validate(
        {
            "id": turn.response["id"],
            "object": "chat.completion",
            "created": int(turn.started_at),
            "model": turn.request["model"],
            "choices": [choice],
            "prompt_token_ids": turn.prompt_token_ids,
        }
    )
