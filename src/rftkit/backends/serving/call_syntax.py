"""Writes the Lark rules, as llguidance reads them, for calls in one model's own syntax."""

import json
import re
from collections.abc import Mapping

from rftkit.chat import json_schema
from rftkit.chat.families import Arguments, Family
from rftkit.records import Json

# With free white space a weak model can spend its whole budget on it. This spacing is also that of
# a call in the history, so the next prompt continues the sampled tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"additionalProperties": False}
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"type", "title", "description", "default", "examples"}
_OF_AN_OBJECT = {
    *_NOTES,
    *_DEFINITIONS,
    "$schema",
    "properties",
    "required",
    "additionalProperties",
}
_OF_A_STRING = {*_NOTES, "enum", "const", "minLength", "maxLength"}
_MAX_DEPTH = 4
_PLAIN = r"[^'\\\n\r]"
# The lexer never backs up, so text that a JSON answer may also begin with is cut as JSON is.
_JSON_LEXEMES = re.compile(r'("[^"]*"|[{}])')


class Rules:
    """One grammar being written. Each method gives an expression, and may add rules for it.

    `markers` are the tokenizer's added tokens, which text cannot spell. Keywords of a schema that
    cannot be enforced are added to `dropped`.
    """

    def __init__(self, family: Family, markers: Mapping[str, int], dropped: set[str]) -> None:
        self._family, self._markers, self._dropped = family, markers, dropped
        longest_first = map(re.escape, sorted(markers, key=len, reverse=True))
        self._marker = re.compile(f"({'|'.join(longest_first) or '(?!)'})")
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def text(self, text: str) -> str:
        """Exactly this text."""
        return " ".join(
            f"<[{self._markers[piece]}]>" if piece in self._markers else json.dumps(piece)
            for part in self._marker.split(text)
            for piece in ([part] if part in self._markers else _JSON_LEXEMES.split(part))
            if piece
        )

    def json(self, schema: Json) -> str:
        schema = {**json_schema.enforceable(schema, self._dropped), "x-guidance": _SPACING}
        return self._rule(f"%json {json.dumps(schema)}")

    def calls(self, functions: list[Json], several: bool) -> str:
        """A whole reply of calls, in any of the family's spellings."""
        return self._any_of(
            [
                f"{self.text(opening)} {self.opened_calls(opening, functions, several)}"
                for opening in self._family.spellings
            ]
        )

    def opened_calls(
        self, opening: str, functions: list[Json], several: bool, written: str = ""
    ) -> str:
        """What follows `opening` and then `written`, or "" if no call begins so."""
        family = self._family
        before, after = family.spellings[opening].split("ARGUMENTS")
        heads = [before.replace("NAME", json.dumps(each["name"])[1:-1]) for each in functions]
        tails = [f"{self._arguments(each)} {self.text(after)}" for each in functions]

        def call(skipped: str) -> str:
            choices = [
                f"{self.text(head.removeprefix(skipped))} {tail}"
                for head, tail in zip(heads, tails, strict=True)
                if head.startswith(skipped)
            ]
            return self._any_of(choices) if choices else ""

        first = call(written)
        if not first:
            return ""
        more = ""
        if several and family.separator:
            more = f"({self.text(family.separator)} {call('') if written else first})*"
        return f"{first} {more} {self.text(family.closing)}"

    def _arguments(self, function: Json) -> str:
        schema = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
        if (style := self._family.arguments) is None:
            return self.json(schema)
        self._dropped |= schema.keys() - _OF_AN_OBJECT
        return self._members(style, schema, schema, 0)

    def _members(self, style: Arguments, schema: Json, root: Json, depth: int) -> str:
        """An object's members, in the order of its schema. Optional ones may be left out."""
        comma, properties = self.text(style.separator), schema.get("properties") or {}
        if not properties and schema.get("additionalProperties", True) is not False:
            before, after = style.key.split("KEY")
            value = self._value(style, {}, root, depth)
            member = self._rule(rf"{self.text(before)} /\w+/ {self.text(after)} {value}")
            return f"({member} ({comma} {member})*)?"
        first = rest = '""'
        for name in sorted(properties, reverse=True) if style.nests else reversed(properties):
            value = self._value(style, properties[name], root, depth)
            member = self._rule(f"{self.text(style.key.replace('KEY', name))} {value} {rest}")
            optional = name not in schema.get("required", ())
            first = self._any_of([member, *[first] * optional])
            rest = self._any_of([f"{comma} {member}", *[rest] * optional])
        return first

    def _value(self, style: Arguments, schema: Json, root: Json, depth: int) -> str:
        """One value, and what ends it."""
        choices = json_schema.choices(schema, root)
        return self._any_of([self._choice(style, each, root, depth) for each in choices])

    def _choice(self, style: Arguments, schema: Json, root: Json, depth: int) -> str:
        kind, keys, may_nest = schema.get("type"), schema.keys(), depth < _MAX_DEPTH
        if style.quote and may_nest and kind == "array" and keys <= {*_NOTES, "items"}:
            item = self._value(style, schema.get("items", {}), root, depth + 1)
            return f'"[" ({item} ({self.text(style.separator)} {item})*)? "]"'
        if style.nests and may_nest and schema.get("properties") and keys <= _OF_AN_OBJECT:
            return f'"{{" {self._members(style, schema, root, depth + 1)} "}}"'
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        values = [schema["const"]] if "const" in schema else schema.get("enum") or []
        is_any = keys <= _NOTES - {"type"}
        is_text = all(isinstance(each, str) for each in values) if values else kind == "string"
        choices = []
        if (is_text or is_any) and not (style.escapes and keys - _OF_A_STRING):
            choices += self._strings(style, schema, values)
        # Text without quotes may as well be JSON.
        if not choices or style.escapes or (is_any and style.quote):
            choices.append(f"{self.json(schema | definitions)} {self.text(style.end)}")
        return self._any_of(choices)

    def _strings(self, style: Arguments, schema: Json, values: list[str]) -> list[str]:
        """Unescaped text: one of `values`, or else any, up to the first marker that can end it."""
        quote, length = (
            style.quote,
            f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}",
        )
        self._dropped |= schema.keys() - _OF_A_STRING
        if values:
            plain = (v for v in values if not style.escapes or re.fullmatch(f"{_PLAIN}*", v))
            return [self.text(f"{quote}{each}{quote}{style.end}") for each in plain]
        if style.escapes:
            return [f"/{quote}{_PLAIN}{length}{quote}/"]
        ending, *rest = self._marker.split(quote + style.end)
        body = f"/(?s:.){length}/"
        body = self._rule(f"{body} {json.dumps(ending)}", "[lazy]") if ending else body
        return [f"{self.text(quote)} {body} {self.text(''.join(rest))}"]

    def _any_of(self, choices: list[str]) -> str:
        return self._rule(" | ".join(choices))

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
