"""How each family of models writes tool calls and thinking. This is data, with no parser in it.

To add a family, add it to `FAMILIES` and to the table in docs/models.md. `templates.py` tries each
on a model's template, `parsing.py` reads replies by its regions, and the backends build their
grammars from its spelling.
"""

import re
from dataclasses import astuple, dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Thinking:
    """The markers around a thought, with which a reply may begin."""

    open: str
    close: str
    vllm_parser: str


@dataclass(frozen=True)
class Arguments:
    """Arguments that are written one by one, each as `key`, its value and `end`.

    A string stands unescaped between two `quote`s. Other values are JSON.
    """

    key: str
    end: str = ""
    separator: str = ""
    quote: str = ""
    escapes: bool = False
    """Whether a string with a quote or a line break in it must be JSON instead."""
    nests: bool = False
    """Whether an object within them is written in this way too. Keys are then sorted."""


@dataclass(frozen=True)
class Region:
    """A part of a reply, between two patterns of the `regex` package.

    Calls are written in a `notation`, unless `argument` matches each of theirs as a `key` and a
    `value`. If the opening has a `name`, the region holds only that function's arguments.
    """

    opening: str
    closing: str
    notation: Literal["json", "gemma", "python"] = "json"
    argument: str | None = None


@dataclass(frozen=True)
class Family:
    """One way of writing calls: `opening`, a `call`, more after `separator`, and `closing`.

    In `call`, NAME and ARGUMENTS stand for those, and the arguments are one JSON object unless
    `arguments` says otherwise. A `separator` of None means one call a message. `calls` finds
    them in a reply, and `attempt` is a pattern for text that tried to be one.
    """

    name: str
    opening: str
    call: str
    separator: str | None
    vllm_parser: str
    calls: Region | None = None
    channels: dict[str, Region] = field(default_factory=dict)
    """Where a reply has its "reasoning" and its "answer", if it marks each of them."""
    closing: str = ""
    arguments: Arguments | None = None
    answer: str = ""
    """What comes before an answer that is no call."""
    other_spellings: dict[str, str] = field(default_factory=dict)
    """Further pairs of `opening` and `call` that the model may choose."""
    other_markers: str = ""
    """Control tokens that its regions need beyond those of the spelling."""
    attempt: str | None = None
    short_ids: bool = False
    """Whether the template insists on call ids of nine letters and digits."""

    @property
    def spellings(self) -> dict[str, str]:
        return {self.opening: self.call, **self.other_spellings}

    @property
    def markers(self) -> str:
        """Text that holds every control token which a reply of this family may use."""
        style = astuple(self.arguments)[:4] if self.arguments else ()
        parts = (self.opening, self.call, self.closing, self.answer, self.other_markers, *style)
        return "".join(filter(None, parts))


_NAME = r"(?P<name>[\w.:-]+)"
# Closing patterns that look past markers inside strings. A body starts at \G, and ends at \K.
_AFTER_JSON = r'\G(?:(?<!\})\s*([{[](?:"(?:\\.|[^"\\])*+"|[^][{}"]++|(?1))*+[]}]))?\K'
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_GLM_CALLS = Region(
    rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
    r"(?:\G|(?<=</arg_value>\s*))</tool_call>",
    argument=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    r"(?=\s*(?:<arg_key>|\Z))",
)
_HARMONY_START = r"(?:<\|start\|>assistant)?"
_HARMONY_END = r"<\|end\|>"

HERMES = Family(
    "hermes",
    opening="<tool_call>",
    call=f"\n{_JSON_CALL}\n</tool_call>",
    separator="\n<tool_call>",
    vllm_parser="hermes",
    # It has no `calls`: the SDK, which has no `regex`, needs the parser in hermes.py too.
)
FAMILIES = {
    each.name: each
    for each in (
        HERMES,
        Family(
            "qwen-xml",
            opening="<tool_call>",
            call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
            separator="\n<tool_call>",
            arguments=Arguments("<parameter=KEY>\n", "\n</parameter>\n"),
            vllm_parser="qwen3_xml",
            calls=Region(
                rf"(?:<tool_call>\s*)?<function={_NAME}>",
                r"(?<=>|\n)</function>\s*(?:</tool_call>|(?=<function=)|\Z)",
                argument=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)"
                r"(?:\n?</parameter>\s*|\n)(?=<parameter=|\Z)",
            ),
        ),
        Family(
            "glm-4.5",
            opening="<tool_call>",
            call="NAME\nARGUMENTS</tool_call>",
            separator="\n<tool_call>",
            arguments=Arguments("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>\n"),
            vllm_parser="glm45",
            calls=_GLM_CALLS,
        ),
        Family(
            "glm-4.7",
            opening="<tool_call>",
            call="NAMEARGUMENTS</tool_call>",
            separator="<tool_call>",
            arguments=Arguments("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"),
            vllm_parser="glm47",
            calls=_GLM_CALLS,
        ),
        Family(
            "llama-3",
            opening='{"name": "',
            call='NAME", "parameters": ARGUMENTS}',
            separator=None,
            vllm_parser="llama3_json",
            other_markers="<|python_tag|>",
            attempt=r'<\|python_tag\|>|\A\s*\{"name": "[^"]+", "parameters"',
            calls=Region(
                r'(?:<\|python_tag\|>|(?<=\A|\}[;\n]))\s*(?=\{\s*"(?:name|type)")',
                rf"{_AFTER_JSON};?",
            ),
        ),
        Family(
            "mistral",
            opening="[TOOL_CALLS]",
            call="NAME[ARGS]ARGUMENTS",
            separator="[TOOL_CALLS]",
            vllm_parser="mistral",
            other_markers="[CALL_ID]",
            short_ids=True,
            calls=Region(
                rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{{))",
                _AFTER_JSON,
            ),
        ),
        Family(
            "mistral-nemo",
            opening="[TOOL_CALLS][",
            call=_JSON_CALL,
            separator=", ",
            closing="]",
            vllm_parser="mistral",
            short_ids=True,
            calls=Region(r"\[TOOL_CALLS\]", _AFTER_JSON),
        ),
        Family(
            "gemma-4",
            opening="<|tool_call>",
            call="call:NAME{ARGUMENTS}<tool_call|>",
            separator="<|tool_call>",
            arguments=Arguments("KEY:", separator=",", quote='<|"|>', nests=True),
            vllm_parser="gemma4",
            calls=Region(
                rf"<\|tool_call>call:{_NAME}(?=\{{)",
                r'\G(?><\|"\|>.*?<\|"\|>|.)*?\K<tool_call\|>',
                "gemma",
            ),
        ),
        Family(
            "gpt-oss",
            opening="<|channel|>commentary to=functions.",
            call="NAME <|constrain|>json<|message|>ARGUMENTS",
            separator=None,
            answer="<|channel|>final<|message|>",
            other_spellings={
                " to=functions.": "NAME<|channel|>commentary json<|message|>ARGUMENTS"
            },
            vllm_parser="openai",
            attempt=r" to=functions\.",
            channels={
                "reasoning": Region(
                    rf"{_HARMONY_START}<\|channel\|>analysis<\|message\|>", _HARMONY_END
                ),
                "answer": Region(
                    rf"{_HARMONY_START}<\|channel\|>(?:final|commentary)"
                    r"(?: <\|constrain\|>\w+)?<\|message\|>",
                    _HARMONY_END,
                ),
            },
            calls=Region(
                rf"{_HARMONY_START}(?:<\|channel\|>\w+)? to=functions\.{_NAME}"
                r"[^{]{0,80}?<\|message\|>",
                rf"{_AFTER_JSON}\s*(?:<\|end\|>|<\|call\|>)?",
            ),
        ),
        Family(
            "lfm2",
            opening="<|tool_call_start|>[",
            call="NAME(ARGUMENTS)",
            separator=", ",
            closing="]<|tool_call_end|>",
            arguments=Arguments("KEY=", separator=", ", quote="'", escapes=True),
            vllm_parser="lfm2",
            calls=Region(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python"),
        ),
    )
}

# A model thinks in the first of these that its template mentions.
THINKING = (
    Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "openai_gptoss"),
    Thinking("<|channel>thought", "<channel|>", "gemma4"),
    Thinking("[THINK]", "[/THINK]", "mistral"),
    Thinking("<think>", "</think>", "qwen3"),
)

ATTEMPTED_CALL = re.compile(
    "|".join({each.attempt or re.escape(each.opening) for each in FAMILIES.values()})
)
"""Finds a call of any family in a reply's text, where only one that could not be parsed is left."""
