"""The reference in docs/config.md against the schema."""

import json

import pytest

from tests.support import ROOT
from tests.support.documents import config_keys, table_rows

KEYS = config_keys()
ROWS = table_rows(ROOT / "docs" / "config.md", "## Keys")
TYPE_NAMES = {"string": "text", "array": "list", "object": "table"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def values_of(field):
    if "anyOf" in field:
        return " or ".join(values_of(each) for each in field["anyOf"] if each["type"] != "null")
    if "enum" in field:
        return ", ".join(f'`"{value}"`' for value in field["enum"])
    # A bound that only keeps a number within its machine type would be noise.
    bounds = [
        f" {sign} {field[name]:,.0f}"
        for name, sign in BOUNDS.items()
        if name in field and abs(field[name]) < 1e18
    ]
    return TYPE_NAMES.get(field["type"], field["type"]) + ",".join(bounds)


def default_of(field):
    if "default" not in field:
        return "required"
    return "unset" if field["default"] is None else f"`{json.dumps(field['default'])}`"


def test_every_key_has_one_row_and_every_row_is_a_key():
    assert {"model", "agent.target", "judge.model"} <= set(KEYS)
    assert sorted(row[0] for row in ROWS) == sorted(f"`{key}`" for key in KEYS)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0].strip("`"))
def test_a_row_gives_the_schemas_values_and_default(row):
    key, values, default, _meaning = row
    field = KEYS[key.strip("`")]
    assert (values, default) == (values_of(field), default_of(field))
