"""A warm start on real, tiny weights: its prompts, what it learns, and who reports it."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rftkit import rft_handler
from rftkit.backends.embedded import driver as embedded
from rftkit.backends.serving.chat_model import ChatModel
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.evaluation.comparison import evaluate
from rftkit.export.model_card import Usage, model_card
from rftkit.training.run import run
from tests.support.real_templates import source_of, tokenizer_of
from tests.support.runtime import ADD
from tests.support.strict_templates import TEMPLATES
from tests.support.tiny_models import CHATML, save_model
from tests.support.training import ask, client, config_for, trajectories, write_transcripts


def in_process(config, run_dir):
    learner = config.train
    return embedded.create(config.model, config.backend, learner, run_dir)


def said(text, thought, **fields):
    return {"role": "assistant", "content": text, "reasoning_content": thought, **fields}


CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": "And kind."},
    {"role": "user", "content": "1 + 2?"},
    said("", "OLD THOUGHT", tool_calls=[CALL]),
    {"role": "tool", "content": "3", "tool_call_id": "c"},
    said("3", "That is it."),
    {"role": "user", "content": [{"type": "text", "text": "Sure?"}]},
    said("Yes.", "I am."),
]


@pytest.mark.parametrize("name", ["qwen3", "no tools", "alternating"])
async def test_the_supervised_prompts_are_those_that_the_gateway_later_makes(
    tmp_path, monkeypatch, name
):
    source = {"qwen3": source_of("qwen3"), "no tools": CHATML}.get(name) or TEMPLATES[name]
    model = save_model(tmp_path / "model", template=source)
    if name == "qwen3":
        (words := tokenizer_of(source)).save_pretrained(model)
        weights = AutoModelForCausalLM.from_pretrained(model)
        weights.resize_token_embeddings(len(words), mean_resizing=False)
        weights.generation_config.eos_token_id = words.convert_tokens_to_ids("<|im_end|>")
        weights.save_pretrained(model)
    trained, tokens_of = [], ChatModel.tokens_of
    monkeypatch.setattr(
        ChatModel, "tokens_of", lambda *given: trained.append(tokens_of(*given)) or trained[-1]
    )

    @rft_handler
    async def replay(payload):
        for at in (3, 5, 7):
            await client.chat.completions.create(model="m", messages=CONVERSATION[:at], tools=[ADD])
        return {"reward": 1}

    (path := tmp_path / "t.jsonl").write_text(
        json.dumps({"messages": CONVERSATION, "tools": [ADD]})
    )
    tables = {"sampling": {"max_tokens": 1}, "warm_start": {"transcripts": str(path), "epochs": 1}}
    config = config_for(tmp_path, model=model, train={"group_size": 2}, **tables)
    await run(config, tmp_path / "run", in_process(config, tmp_path / "run"), replay)

    served = [list(turn.prompt_token_ids) for turn in trajectories(tmp_path)[0].turns]
    assert [prompt for prompt, _ in trained[-3:]] == served
    if name == "qwen3":
        decode = AutoTokenizer.from_pretrained(model).decode
        assert ["OLD THOUGHT" in decode(prompt) for prompt in served] == [False, True, False]
        assert decode(trained[-1][1]) == "<think>\nI am.\n</think>\n\nYes.<|im_end|>"


async def test_it_learns_and_eval_and_the_card_give_all_three_models(tmp_path, llama):
    @rft_handler
    async def agent(payload):
        reply = (await ask(payload["prompt"])).message.content
        return {"reward": float(reply == "ok") + len(set(reply)) / 100 * (payload["prompt"] == "t")}

    source = write_transcripts(tmp_path / "t.jsonl", [(f"{n}", "ok") for n in range(9)])
    config = config_for(
        tmp_path,
        "t",
        ["9"],
        model=llama,
        train={"group_size": 16},
        sampling={"max_tokens": 4, "temperature": 2},
        warm_start={"transcripts": source, "learning_rate": 0.02, "epochs": 6},
    )
    folder = tmp_path / "run"
    summary = await run(config, folder, in_process(config, folder), agent)
    assert [each.pass_at_1 for each in summary.evals] == [0, 1, 1]

    card = await evaluate(config, folder, "latest", agent=agent, backends=in_process)
    assert [(m.name, m.success.mean) for m in card.models] == [
        *(("base", 0), ("warm-started", 1), ("tuned", 1))
    ]
    with checkpoint_snapshot(folder, "latest") as model:
        text = model_card(model, Usage(False, False, False, {}))
    assert "supervised training on 9 transcripts and 1 steps of reinforcement learning" in text
    assert "| 3 (warm start) | reward 1.000" in text
