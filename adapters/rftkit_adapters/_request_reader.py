"""Reads a provider's request field by field, so that none is lost unnoticed."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

Json = dict[str, Any]

_JSON_NAMES = {
    str: "a string",
    list: "a list",
    dict: "an object",
    int: "a whole number",
    bool: "true or false",
}


class Refusal(Exception):
    """A request that the policy cannot be sent. `field` is the path of what is wrong with it."""

    def __init__(
        self, field: str, reason: str, verdict: str = "not supported in a rollout"
    ) -> None:
        super().__init__(f"`{field}` is {verdict}: {reason}")
        self.field = field


class RequestReader:
    """A JSON object at `path` in a request. It remembers which of its fields were not read."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise Refusal(path or "body", "it must be an object.", "not valid")
        self.path = path
        self.unread: Json = {name: each for name, each in value.items() if each is not None}
        self._inner: list[RequestReader] = []

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}".lstrip(".")

    def take(self, name: str, kind: type = object, required: bool = False) -> Any:
        """The field's value, or None if it is absent."""
        value = self.unread.pop(name, None)
        if (required and value is None) or not isinstance(value, kind | None):
            raise Refusal(self.path_of(name), f"it must be {_JSON_NAMES[kind]}.", "not valid")
        return value

    def choose(self, name: str, *values: str) -> str:
        """The value of a field that must be one of these."""
        value = self.unread.pop(name, None)
        if value not in values:
            raise Refusal(self.path_of(name), f"it must be {' or '.join(values)}.", "not valid")
        return str(value)

    def child(self, name: str) -> "RequestReader":
        """The object in a field, which is empty if the field is absent."""
        self._inner.append(inner := RequestReader(self.take(name, dict) or {}, self.path_of(name)))
        return inner

    def children(self, name: str) -> list["RequestReader"]:
        items = enumerate(self.take(name, list) or ())
        readers = [RequestReader(item, f"{self.path_of(name)}[{index}]") for index, item in items]
        self._inner += readers
        return readers

    def rest(self, refused: Mapping[str, str], harmless: Collection[str]) -> Json:
        """The unread fields that are not `harmless`, by their dotted names.

        One that is `refused`, and not empty, raises `Refusal` with its reason.
        """
        rest = {}
        for reader in self._everywhere():
            for name, value in reader.unread.items():
                if name in refused and value:
                    raise Refusal(reader.path_of(name), refused[name])
                if name not in refused and name not in harmless:
                    rest[re.sub(r"\[\d+]", "", reader.path_of(name))] = value
        return rest

    def _everywhere(self) -> Iterator["RequestReader"]:
        yield self
        for inner in self._inner:
            yield from inner._everywhere()
