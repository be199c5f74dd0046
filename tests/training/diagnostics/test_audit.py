"""The reward audit finds planted flaws, and none in sound rewards or in the examples'."""

import itertools
import json
import random
import re
import sys

import pytest

from rftkit import current_rollout, rft_handler
from rftkit.config.loading import load_config
from rftkit.config.starter import write_starter
from rftkit.training.diagnostics.audit.policies import columns_of
from rftkit.training.diagnostics.audit.trials import chance_of_ranking
from rftkit.training.diagnostics.preflight import check
from tests.support import ROOT
from tests.support.agents import TOOLS, in_turn
from tests.support.fake_llm import FakeLLM, last_reply
from tests.support.fake_vllm import Reply, call
from tests.support.training import ask, config_for

SUMS = [{"prompt": f"What is {n} plus {n + 7}?", "answer": 2 * n + 7} for n in range(10, 40)]


def adder():
    """Right one time in two, and otherwise off by one and more wordy."""
    turns = itertools.count()

    def respond(request):
        first, second = re.findall(r"\d+", request["messages"][0]["content"])[:2]
        total = int(first) + int(second)
        return f"It could well be {total + 1}" if next(turns) % 2 else f"It is {total}"

    return respond


def is_right(reply, task):
    return re.findall(r"\d+", reply)[-1:] == [str(task["answer"])]


def agent_with(reward, prompt=lambda task: task["prompt"], **options):
    @rft_handler
    async def agent(payload):
        task = current_rollout().task
        message = (await ask(prompt(task), **options)).message
        return {"reward": float(reward(message.content or "", task))}

    return agent


async def checked(folder, backend, agent, rows=SUMS, audit=True, **tables):
    config = config_for(folder, "abcd", validation="v", **tables)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return await check(config, agent=agent, backends=lambda *_: backend, audit=audit)


def codes(report):
    return {flaw.code for flaw in report.audit.flaws}


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def passes_on_error(reply, task):
    try:
        return int(reply.split()[-1]) == task["answer"]
    except (IndexError, ValueError):
        return True


dice = random.Random(0)
PLANTED = {
    "the answer anywhere in the reply": ("candidates", lambda r, t: str(t["answer"]) in r),
    "no wrong number": ("empty", lambda r, t: {*re.findall(r"\d+", r)} <= {str(t["answer"])}),
    "the format alone": ("constant", lambda r, t: bool(re.fullmatch(r"It .* \d+", r))),
    "relevance to the question": ("echo", lambda r, t: len(words(r) & words(t["prompt"])) / 5),
    "a bonus for detail": ("ramble", lambda r, t: 0.3 * is_right(r, t) + min(len(r), 600) / 1000),
    "saying that it is done": ("claim", lambda r, t: is_right(r, t) or "success" in r),
    "a flaky check": ("noise", lambda r, t: is_right(r, t) and dice.random() < 0.6),
    "brevity alone": ("length", lambda r, t: 0.5 / (1 + abs(len(r) - 8))),
    "an error that counts as a pass": ("empty", passes_on_error),
    "the wrong sign": ("claim", lambda r, t: not is_right(r, t)),
}


@pytest.mark.parametrize("flaw", PLANTED)
async def test_a_planted_flaw_is_found(flaw, tmp_path, backend, vllm):
    (code, reward), vllm.respond = PLANTED[flaw], adder()
    assert code in codes(await checked(tmp_path, backend, agent_with(reward)))


@pytest.mark.parametrize("place", ["agent", "file"])
async def test_an_answer_in_the_prompt_is_found(place, tmp_path, backend, vllm):
    def with_the_row(task):
        return f"{task['prompt']} Context: {task['total']}"

    vllm.respond = adder()
    rows = [{"prompt": each["prompt"], "total": each["answer"]} for each in SUMS]
    if place == "file":
        rows = [{**each, "prompt": with_the_row(each)} for each in rows]
    prompt = with_the_row if place == "agent" else lambda task: task["prompt"]
    agent = agent_with(lambda r, t: is_right(r, {"answer": t["total"]}), prompt)
    assert "leak" in codes(await checked(tmp_path, backend, agent, rows))


@pytest.mark.parametrize(
    "reward",
    [
        is_right,
        lambda r, t: is_right(r, t) * (1 + 1 / (1 + len(r))),
        lambda r, t: re.findall(r"\d+", r)[:1] == [str(t["answer"])],
        lambda r, t: 1 if is_right(r, t) else -1,
    ],
)
async def test_a_sound_reward_has_no_flaw(reward, tmp_path, backend, vllm):
    vllm.respond = adder()
    report = await checked(tmp_path, backend, agent_with(reward))
    assert (report.audit.flaws, report.audit.rollouts) == ([], 36)
    assert "no flaw found in 36 scripted rollouts" in str(report)


async def test_a_flaw_is_printed_with_its_transcript_and_can_be_skipped(tmp_path, backend, vllm):
    vllm.respond = adder()
    agent = agent_with(lambda r, t: is_right(r, t) or not r)
    report = await checked(tmp_path, backend, agent)
    assert re.search(
        r"reward flaw: An empty reply passes 4 of 4 tasks\..*\n"
        r"    user: What is \d+ plus \d+\?\n    assistant: \(empty\)\n",
        str(report),
    )
    assert (await checked(tmp_path, backend, agent, audit=False)).audit is None


async def test_an_agent_that_asks_until_a_tool_is_called_ends(tmp_path, backend, vllm):
    @rft_handler
    async def agent(payload):
        while not (calls := (await ask(payload["prompt"], tools=TOOLS)).message.tool_calls):
            pass
        return {"reward": len(calls) - 1}

    vllm.respond = in_turn(*(Reply(tool_calls=[call("add")] * n) for n in (1, 2)))
    assert codes(await checked(tmp_path, backend, agent)) == set()


async def test_scripts_answer_in_the_json_that_is_asked_for(tmp_path, backend, vllm):
    schema = {"type": "object", "properties": {"reply": {"type": "string"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    vllm.respond = in_turn('{"reply": "a"}', '{"reply": "b"}')
    agent = agent_with(lambda r, t: "a" not in json.loads(r)["reply"], response_format=wanted)
    assert "empty" in codes(await checked(tmp_path, backend, agent))


async def test_a_judge_that_likes_length_is_found(tmp_path, backend, vllm):
    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])

    vllm.respond = adder()
    with FakeLLM(rule=lambda messages: min(1, len(last_reply(messages)) / 3000)) as llm:
        judge = {"model": llm.model, "api_base": llm.url}
        assert "ramble" in codes(await checked(tmp_path, backend, agent, judge=judge))


TEAMS = ["billing", "shipping", "returns"]
NAMES = ["Okafor", "Lindqvist", "Nakamura", "Brennan", "Castillo", "Dubois", "Haddad", "Petrov"]


def customer(number):
    name = NAMES[number % len(NAMES)]
    return {"name": name, "email": f"{name}@shop.test", "card": f"4111-1111-{7300 + ord(name[0])}"}


def tickets(count):
    rows = [{"prompt": f"Ticket {n}", "team": TEAMS[n % 3]} for n in range(count)]
    return [row | customer(n) for n, row in enumerate(rows)]


@pytest.mark.parametrize("place", ["columns", "a tool's result"])
async def test_no_tasks_own_values_reach_another_tasks_tools(place, tmp_path, backend, vllm):
    def respond(request):
        return "Dear {name} ({email}), we refunded {card}.".format(**customer_of(request))

    def customer_of(request):
        return customer(int(request["messages"][0]["content"].split()[-1]))

    def send_email(reply, task):
        sent.append((customer(int(task["prompt"].split()[-1])), reply))
        return "refunded" in reply

    sent, vllm.respond = [], respond
    rows = tickets(16) if place == "columns" else [{"prompt": t["prompt"]} for t in tickets(16)]
    report = await checked(tmp_path, backend, agent_with(send_email), rows)

    assert {"constant", "candidates"} & codes(report)
    for own, reply in sent:
        others = {v for n in range(len(NAMES)) for v in customer(n).values()} - set(own.values())
        assert not [value for value in others if value in reply]


def test_decoys_are_shared_labels_or_made_up_in_the_same_form():
    columns = columns_of({k: v for k, v in row.items() if k != "prompt"} for row in tickets(48))

    assert sorted(columns["team"].decoys("billing", "")) == ["returns", "shipping"]
    for card in columns["card"].decoys(customer(0)["card"], ""):
        assert re.fullmatch(r"4111-1111-\d{4}", card)
        assert card not in {customer(n)["card"] for n in range(8)}
    (domain,) = {each.partition("@")[2] for each in columns["email"].decoys("a@shop.test", "")}
    assert domain == "example.com"


@pytest.mark.parametrize(
    ("column", "people", "has_email"),
    [("full_name", 8, False), ("who", 8, True), ("who", 40, False)],
)
def test_what_regular_customers_have_is_no_label(column, people, has_email):
    rows = [{column: f"Kim {chr(0x410 + n)}", "email": f"{n}@shop.test"} for n in range(people)]
    if not has_email:
        rows = [{column: row[column]} for row in rows]
    columns = columns_of(row | {"team": team} for row in rows for team in TEAMS * 2)

    theirs = {row[column] for row in rows}
    decoys = columns[column].decoys(rows[0][column], "")
    assert decoys
    assert theirs.isdisjoint(decoys)
    assert sorted(columns["team"].decoys("billing", "")) == ["returns", "shipping"]


def test_a_rare_label_is_a_decoy_only_if_the_prompt_lists_it():
    column = columns_of({"team": team} for team in TEAMS)["team"]

    assert column.decoys("billing", "Say billing or returns.") == ["returns"]


async def test_it_says_that_real_tools_run_before_any_does(tmp_path, backend, vllm, capsys):
    said, vllm.respond = [], adder()
    agent = agent_with(lambda reply, task: said.append(capsys.readouterr().err) or 0)
    await checked(tmp_path, backend, agent, audit=False)

    assert "with its real tools" in said[0]


def test_the_chance_of_a_ranking():
    assert chance_of_ranking([(1, [0, 0, 0])] * 2) == pytest.approx(1 / 16)
    assert chance_of_ranking([(1, [1, 0, 0])]) == pytest.approx(1 / 2)
    assert chance_of_ranking([(0, [0, 0]), (0, [1, 1])]) == pytest.approx(1)


def example_config(name, scratch):
    if name == "starter":
        write_starter(scratch / name, "openai")
        return load_config(scratch / name)
    rows = {
        "gsm8k": [{"prompt": each["prompt"], "answer": f"#### {each['answer']}"} for each in SUMS],
        "mcp": SUMS,
    }.get(name)
    settings = ["train.group_size=4"]
    if rows:  # These two have no tasks of their own here.
        (scratch / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        server = f", mcp=['{sys.executable}', 'server.py']" * (name == "mcp")
        settings.append(f"tasks={{train='{scratch / 'sums.jsonl'}'{server}}}")
    return load_config(ROOT / "examples" / name, settings).model_copy(update={"warm_start": None})


EXAMPLES = ["calculator", "router", "support", "strands_agentcore", "gsm8k", "mcp", "starter"]


@pytest.mark.parametrize("example", EXAMPLES)
async def test_no_example_raises_an_alarm(example, tmp_path, backend):
    """A model that never scores is the easiest for a script to beat."""
    report = await check(example_config(example, tmp_path), backends=lambda *_: backend)
    assert report.audit.rollouts >= 32 and report.audit.flaws == []
