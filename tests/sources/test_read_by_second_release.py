"""What the code of release 0.2.0 read rightly keeps its rows, its places and its ids."""

import gzip
import json
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet

from tests.support import ROOT
from tests.support.releases import unpack_the_release

PRINT_ALL = """
import json, pathlib
from rftkit.tasks import read_rows
from rftkit.tasks.taskset import with_ids
from rftkit.transcripts import read_transcripts

found = {}
for path in pathlib.Path("tasks").iterdir():
    found[str(path)] = [[t.id, t.row, t.source, t.place] for t in with_ids([read_rows(path)])]
for path in [*pathlib.Path("talks").iterdir(), "talks", "captured"]:
    read = read_transcripts(str(path), lambda warning: None)
    found[str(path)] = [[t.id, t.messages, t.tools, t.reward, t.source] for t in read]
print(json.dumps(found))
"""
CAPTURE = """
from rftkit import capture_for_model_call, capture_id, record_feedback, rft_handler

@rft_handler
def agent(payload):
    messages = []
    for text in ("Hi", "And?"):
        messages.append({"role": "user", "content": text})
        reply = {"choices": [{"message": {"content": "Hello."}, "finish_reason": "stop"}]}
        capture_for_model_call().add("chat", {"model": "m", "messages": messages}, lambda: reply)
        messages.append({"role": "assistant", "content": "Hello."})
    return capture_id()

agent({})
record_feedback(agent({}), 0)
"""
TASKS = [{"prompt": f"Café {n}?", "answer": {"n": n / 2, "of": [n]}, "x": None} for n in range(80)]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TALKS = [
    {
        "messages": [
            {"role": "user", "content": f"Café {n}?"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "found"},
            {"role": "assistant", "content": "Yes."},
        ],
        "tools": TOOLS,
        "reward": n % 2,
    }
    for n in range(80)
]


def save_in_every_way(rows, folder):
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    texts = {
        "lines.jsonl": "\n".join(lines),
        "windows.jsonl": "\ufeff" + "\r\n".join(lines) + "\r\n\r\n",
        "joined.ndjson": f"{lines[0]}{lines[1]}\n\ufeff{lines[2]}\n// a note\n{lines[3]},\n",
        "broken.jsonl": "\n".join(['["cut', *lines, '{"cut', lines[0]]),
        "large.jsonl": "\n".join(['["cut', *(line + " " * 40_000 for line in lines)]),
        "array.json": json.dumps(rows, indent=2),
        "large.json": "[" + ",\n".join(line + " " * 40_000 for line in lines) + "]",
        "wrapped.json": json.dumps({"version": 1, "data": rows}),
        "large-wrapped.json": '{"data": [\n' + f",{' ' * 220_000}\n".join(lines) + "]}",
        "objects.json": "\n".join(json.dumps(row, indent=2) for row in rows),
        "one.json": json.dumps(rows[0], indent=2),
    }
    folder.mkdir()
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(texts["lines.jsonl"].encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "table.parquet")


def test_rows_places_and_ids_are_the_same(tmp_path):
    def python(code, release, **variables):
        environment = os.environ | {"PYTHONPATH": f"{release / 'src'}:{release / 'adapters'}"}
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=environment | variables)

    unpack_the_release(tmp_path, "4152003")
    save_in_every_way(TASKS, tmp_path / "tasks")
    save_in_every_way(TALKS, tmp_path / "talks")
    (tmp_path / "tasks" / "a.csv").write_bytes("Title\nprompt;n\nOù ça ?;007\n".encode("cp1252"))
    (tmp_path / "tasks" / "b.tsv").write_text('```\nprompt\tn\n"a\nb"\t1\n```\n')
    python(CAPTURE, tmp_path, RFT_CAPTURE="captured")

    before = json.loads(python(PRINT_ALL, tmp_path))
    assert len(before) == 30 and all(before.values())
    assert json.loads(python(PRINT_ALL, ROOT)) == before
