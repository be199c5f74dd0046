import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.records import Eval, Step
from rftkit.store import Store


async def shown(run_dir, rewards, validations=(), charset="utf-8", columns=80):
    with Store.open(run_dir) as store:
        for number, reward in enumerate(rewards, 1):
            await store.add_step(Step(number, number, reward, 1.0, 1, {number: "trained"}), {})
        for number, reward in validations:
            await store.add_eval(Eval(number, number, reward, 0.5, 10))
    runner = CliRunner(charset=charset, env={"COLUMNS": str(columns)})
    text = runner.invoke(app, ["show", str(run_dir)], catch_exceptions=False).stdout
    chart = text.split("\n\n")[1:-1]
    return chart[0].splitlines() if chart else None


async def test_the_curve_rises_with_the_reward_and_has_no_escape_codes(tmp_path):
    lines = await shown(tmp_path, [n / 20 for n in range(1, 21)], [(0, 0.0), (20, 0.5)])

    rows = [line.partition(" | ")[2] for line in lines[2:-3]]
    starts = [len(row) - len(row.lstrip()) for row in rows]
    assert starts == sorted(starts, reverse=True)
    assert [row.index("o") for row in rows if "o" in row] == [50, 0]
    assert lines[-2].split() == ["|", "0", "4", "8", "12", "16", "20"]
    assert "\x1b" not in "".join(lines)


@pytest.mark.parametrize("columns", [40, 80, 300])
@pytest.mark.parametrize(
    "rewards", [[0.0, 0.0], [-3.0, None, -3.0], [1e-9, 2e-9], [-1e30, 1e30], [0.1, 0.9] * 30]
)
async def test_any_rewards_fit_the_terminal(tmp_path, rewards, columns):
    lines = await shown(tmp_path, rewards, columns=columns)
    assert max(map(len, lines)) <= columns
    assert any("\u2801" <= letter <= "\u28ff" for letter in "".join(lines))


@pytest.mark.parametrize(
    ("rewards", "charset"), [([], "utf-8"), ([1.0, None], "utf-8"), ([0.0, 1.0], "ascii")]
)
async def test_there_is_no_chart_where_none_can_be_drawn(tmp_path, rewards, charset):
    assert await shown(tmp_path, rewards, charset=charset) is None
