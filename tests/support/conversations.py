"""One small conversation with a tool, and ways to read files of transcripts."""

import json

from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.transcripts import read_transcripts

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
SPEC = {"name": "weather", "description": "Now.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": SPEC}]
ARGUMENTS = {"city": "Malmö"}
FUNCTION = {"name": "weather", "arguments": '{"city":"Malmö"}'}
SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Rain?"}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call_1", "type": "function", "function": FUNCTION}],
}
RESULT = {"role": "tool", "content": "wet", "tool_call_id": "call_1"}
ANSWER = {"role": "assistant", "content": "Yes."}
MESSAGES = [SYSTEM, ASKED, CALLING, RESULT, ANSWER]


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def read(path, *rows, **options):
    """The transcripts of a source, which is first written if there are `rows`, and the warnings."""
    if rows:
        write(path, *rows)
    warnings = []
    return list(read_transcripts(str(path), warnings.append, **options)), warnings


def meaning(transcript):
    """What a model is shown of it and learns, which is the same however its JSON is spaced."""
    messages = json.loads(json.dumps(transcript.messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages, transcript.tools, transcript.options


def command(*words):
    return CliRunner().invoke(app, ["transcripts", *map(str, words)], catch_exceptions=False)
