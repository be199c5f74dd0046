"""Misses that climb: their alarm, their warning, and the means that leave them out."""

from collections import Counter

from rftkit import rft_handler
from tests.support.training import ask, run_with


async def test_they_raise_one_alarm_and_their_warning_is_not_repeated(tmp_path, backend, capsys):
    misses, seen = [1, 2, 1, 11, 11], Counter()

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        step = int(payload["model_name"].partition("@")[2])
        seen[step] += 1
        if (number := seen[step]) <= misses[step]:
            raise RecursionError(f"It went round in circles, saying {'no ' * step}.")
        return {"reward": number % 3, "metrics": {"tool_errors": 0}}

    train = {"steps": 5, "group_size": 8}
    summary = await run_with(tmp_path, backend, agent, *"abcdefgh", train=train)

    alarmed = [s.step for s in summary.steps if any(a.code == "miss_rate" for a in s.alarms)]
    assert alarmed == [4]
    for text in (capsys.readouterr().err, "\n".join(summary.history())):
        assert "More rollouts are missing: 11 of 64 (17%, up from 2%)" in text
        assert text.count("is scored as a miss") == 1
        assert "[tool_errors 0 (53 rollouts)]  (misses: 11 agent_error)" in text
