"""Reduces a JSON schema to what a grammar can enforce."""

import re
from typing import Any

from rftkit.records import Json

_UNENFORCEABLE = frozenset(
    {
        *("uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
        *("not", "if", "then", "else", "dependentRequired", "dependentSchemas", "dependencies"),
        *("unevaluatedItems", "unevaluatedProperties"),
    }
)
_FORMATS = (
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
)
_UUID = re.compile(r"uuid([1-8])")
_UUID_PATTERN = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# Look-arounds, word boundaries and back-references.
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(\\\\)*\\[bB1-9]")

_ONE_OR_MANY = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def enforceable(schema: Json, dropped: set[str]) -> Json:
    """`schema` without the keywords that no grammar can hold to, which are added to `dropped`."""
    definitions = schema.get("$defs")

    def reduced(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(reduced, node))
        if not isinstance(node, dict):
            return node
        kept = {}
        for key, value in _restated(node, definitions).items():
            if key in _ONE_OR_MANY:
                kept[key] = reduced(value)
            elif key in _BY_NAME and isinstance(value, dict):
                kept[key] = {name: reduced(each) for name, each in value.items()}
            elif key == "format" and value not in _FORMATS:
                dropped.add(f"format: {value}")
            elif key in _UNENFORCEABLE or (key == "pattern" and _NOT_REGULAR.search(str(value))):
                dropped.add(key)
            else:
                kept[key] = value
        return kept

    return dict(reduced(schema))


def partly_enforced(dropped: set[str]) -> str:
    """The warning for what `enforceable` dropped."""
    return (
        f"A schema is enforced only in part: the grammar cannot hold a reply to "
        f"{', '.join(f'`{name}`' for name in sorted(dropped))}. The rest is enforced. Check that "
        "part in the agent, and give a reply that breaks it a low reward."
    )


def _restated(node: Json, definitions: Any) -> Json:
    """Pydantic's `UUID4` and enum-keyed `dict`, restated in keywords that a grammar knows."""
    if version := _UUID.fullmatch(str(node.get("format"))):
        rest = {key: value for key, value in node.items() if key != "format"}
        return {"pattern": _UUID_PATTERN % version[1], **rest}
    names = node.get("propertyNames")
    if isinstance(names, dict) and isinstance(definitions, dict) and "$ref" in names:
        names = definitions.get(str(names["$ref"]).removeprefix("#/$defs/"))
    if (
        not (isinstance(names, dict) and isinstance(names.get("enum"), list))
        or "properties" in node
    ):
        return node
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    properties = dict.fromkeys(map(str, names["enum"]), node.get("additionalProperties", True))
    return {**rest, "properties": properties, "additionalProperties": False}


def choices(node: Any, root: Json, depth: int = 3) -> list[Json]:
    """The schemas that a value may match, each of one type, with `$ref`s looked up in `root`."""
    if not isinstance(node, dict):
        return [{}]
    table, _, name = str(node.get("$ref")).removeprefix("#/").partition("/")
    if name in root.get(table, ()):
        options = [root[table][name]]
    elif isinstance(node.get("type"), list):
        options = [{**node, "type": kind} for kind in node["type"]]
    else:
        options = node.get("anyOf") or node.get("oneOf") or []
    if not (options and depth):
        return [node]
    return [choice for each in options for choice in choices(each, root, depth - 1)]
