"""Routes a support message to a team, with one model call and a one-word reply."""

import csv
import os
from pathlib import Path

from openai import AsyncOpenAI

from rftkit import current_rollout, rft_handler
from rftkit_adapters.openai import wrap_client

client = wrap_client(AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY", "unset")))

with Path(__file__).with_name("teams.csv").open(encoding="utf-8", newline="") as file:
    EXAMPLES = {row["category"]: row["text"] for row in csv.DictReader(file)}
TEAMS = {team.lower(): team for team in EXAMPLES}

PREAMBLE = [
    {
        "role": "system",
        "content": f"Reply with the team that should handle the message: {', '.join(EXAMPLES)}.",
    },
    *(
        {"role": role, "content": content}
        for team, text in EXAMPLES.items()
        for role, content in (("user", text), ("assistant", team))
    ),
]


@rft_handler
async def route(payload):
    messages = [*PREAMBLE, {"role": "user", "content": payload["prompt"]}]
    reply = await client.chat.completions.create(model="gpt-4o-mini", messages=messages)
    team = TEAMS.get((reply.choices[0].message.content or "").strip().lower())
    result = {"team": team}
    if rollout := current_rollout():  # None in production
        # No credit for naming a wrong team: in a group with no right answer, that would teach
        # the model to favour it, until some teams were never tried again.
        result["reward"] = float(team == rollout.task["category"])
    return result
