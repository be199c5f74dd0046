"""Parses a reply into content, reasoning and tool calls, by its family's patterns.

transformers has a parser for such patterns too, but not in the releases that ART and Tinker pin.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import regex

from rftkit.chat import hermes, notations
from rftkit.chat.families import HERMES, Family, Region, Thinking
from rftkit.chat.messages import tool_call
from rftkit.records import Json


class ParsedReply(NamedTuple):
    content: str | None
    reasoning: str | None
    calls: list[Json]


class _Piece(NamedTuple):
    """A region's text. `name` is that of the function, where the opening has one."""

    text: str
    name: str | None = None
    is_closed: bool = True


def parse_reply(
    family: Family, thinking: Thinking | None, text: str, tools: list[Json] | None
) -> ParsedReply:
    """With no `tools`, nothing is a call. A malformed call stays in the content, as text."""
    regions = dict(family.channels)
    if thinking:
        opening = rf"(?<=\A\s*){regex.escape(thinking.open)}"
        regions.setdefault("reasoning", Region(opening, regex.escape(thinking.close)))
    pieces, calls = _pieces(text, regions), []
    if tools and family.calls:
        with_calls = _pieces(text, {**regions, "calls": family.calls})
        try:
            found = (each for piece in with_calls["calls"] for each in _functions(piece, family))
            calls = [_call(function, family, tools) for function in found]
            pieces = with_calls
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
    answer = _joined(pieces["answer"]) + "".join(piece.text for piece in pieces["content"])
    content: str | None = answer
    if tools and family is HERMES:
        content, calls = hermes.parse_tool_calls(answer)
    if content != text:
        content = (content or "").strip() or (None if calls else "")
    return ParsedReply(content, _joined(pieces["reasoning"]) or None, calls)


def _pieces(text: str, regions: dict[str, Region]) -> dict[str, list[_Piece]]:
    """The text of each region, by its name. What lies outside them all is "content"."""
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    position = 0
    while found := _next_opening(text, position, regions):
        name, opening = found
        pieces["content"].append(_Piece(text[position : opening.start()]))
        closing = regex.search(regions[name].closing, text, regex.DOTALL, pos=opening.end())
        end = closing.start() if closing else len(text)
        function = opening.groupdict().get("name")
        pieces[name].append(_Piece(text[opening.end() : end], function, bool(closing)))
        if closing is None:
            return pieces
        if closing.end() == position:  # Both patterns may match nothing.
            break
        position = closing.end()
    pieces["content"].append(_Piece(text[position:]))
    return pieces


def _next_opening(
    text: str, position: int, regions: dict[str, Region]
) -> tuple[str, regex.Match[str]] | None:
    """The region that opens first. Of two in one place, it is the one with the longer opening."""
    found = [
        (name, opening)
        for name, region in regions.items()
        if (opening := regex.search(region.opening, text, regex.DOTALL, pos=position))
    ]
    return min(found, key=lambda each: (each[1].start(), -each[1].end()), default=None)


def _joined(pieces: list[_Piece]) -> str:
    return "\n".join(piece.text.strip() for piece in pieces)


def _functions(piece: _Piece, family: Family) -> Iterator[Json]:
    """Some families write a list of calls between one pair of markers."""
    assert family.calls is not None
    if pattern := family.calls.argument:
        if not piece.is_closed:
            raise ValueError("The call was cut off, though its first arguments can be read.")
        pairs = regex.finditer(pattern, piece.text, regex.DOTALL)
        value = {pair["key"]: pair["value"] for pair in pairs}
    else:
        value = json.loads(notations.AS_JSON[family.calls.notation](piece.text))
    if piece.name:
        yield {"name": piece.name, "arguments": value}
    else:
        yield from value if isinstance(value, list) else [value]


def _call(function: Json, family: Family, tools: list[Json]) -> Json:
    name = function["name"]
    arguments = function["arguments" if "arguments" in function else "parameters"]
    if family.arguments and isinstance(arguments, dict):
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        is_quoted = bool(family.arguments.quote)
        arguments = notations.typed(arguments, schemas.get(name) or {}, is_quoted)
    call = tool_call(name, arguments)
    if call is None:
        raise ValueError("The call is malformed.")
    return {**call, "id": secrets.token_hex(5)[:9]} if family.short_ids else call
