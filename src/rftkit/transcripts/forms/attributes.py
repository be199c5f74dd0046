"""Lists and objects that a span holds as one attribute for each value."""

from typing import Any

from rftkit.records import Json


class _Branch(dict[str, Any]):
    """Made of attributes' names, unlike an object that is one attribute's value."""


def nested(attributes: Json, prefix: str) -> Any:
    """The value at `prefix`, from attributes such as `PREFIX.0.role`. None if there is none."""
    tree = _Branch()
    for name, value in attributes.items():
        if f"{name}.".startswith(f"{prefix}.") or prefix.startswith(f"{name}."):
            _put(tree, name, value)
    found: Any = tree
    for step in prefix.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return _with_lists(found)


def _put(tree: Json, name: str, value: Any) -> None:
    *steps, last = name.split(".")
    for step in steps:
        if not isinstance(tree.get(step), _Branch):
            tree[step] = _Branch()
        tree = tree[step]
    tree[last] = value


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, _Branch):
        return tree
    if tree and all(name.isdecimal() for name in tree):
        return [_with_lists(tree[name]) for name in sorted(tree, key=int)]
    return {name: _with_lists(value) for name, value in tree.items()}
