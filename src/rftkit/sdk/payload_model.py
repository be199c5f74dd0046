"""Builds the pydantic model that a handler takes, from the dict that a trainer sends."""

import inspect
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from rftkit.errors import UsageError
from rftkit.sdk.payload import ID_KEYS, get_field, task_of


def names_a_rollout(payload: object) -> bool:
    return get_field(get_field(payload, "metadata"), *ID_KEYS) is not None


def annotated_model(func: Any, annotation: object) -> Any:
    """The pydantic model that a parameter of `func` must be, or None if a dict will do."""
    while isinstance(func, partial):
        func = func.func
    module = sys.modules.get(getattr(func, "__module__", ""))
    names = getattr(inspect.unwrap(func), "__globals__", vars(module) if module else {})
    try:
        # Only this one, since the handler's other annotations may name what is not imported.
        hint = get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), names)["it"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return None
    choices = [each for each in get_args(hint) or [hint] if each is not type(None)]
    is_plain = len(choices) == 1 and get_origin(hint) is not list
    return choices[0] if is_plain and hasattr(choices[0], "model_validate") else None


def built_from(model: Any, payload: dict[str, Any]) -> Any:
    """The model, with its fields from the task's row, or else from the payload."""
    from pydantic import ValidationError

    from rftkit.sdk.models import RolloutRequest

    if issubclass(model, RolloutRequest):
        return model.model_validate(payload)
    row = task_of(payload)
    given = {**{key: value for key, value in payload.items() if _takes(model, key)}, **row}
    fields = dict(given) if model.model_config.get("extra") == "allow" else {}
    for name, field in model.model_fields.items():
        keys = _keys_of(field) or [name]
        if found := [key for key in (*keys, name) if key in given]:
            fields[found[0] if found[0] in keys else keys[0]] = given[found[0]]
    try:
        return model.model_validate(fields, strict=False)  # A CSV file's cells are all text.
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
        )
        raise UsageError(
            f"The task's row does not make a {model.__name__}, which the handler takes "
            f"({problems}). Give each task a column for each of its fields. For tasks that come "
            "from capture, list those fields in RFT_CAPTURE_FIELDS."
        ) from None


def _takes(model: Any, key: str) -> bool:
    """Whether the model has a field for this part of the trainer's payload.

    An optional `metadata` of the model's own does not get ours, which holds the rollout's secret.
    """
    field = model.model_fields.get(key)
    if key != "metadata" or field is None or field.is_required():
        return field is not None
    from rftkit.sdk.models import RolloutMetadata

    return RolloutMetadata in (field.annotation, *get_args(field.annotation))


def _keys_of(field: Any) -> list[str]:
    """The keys under which the field's aliases look for it."""
    aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
    return [getattr(alias, "path", [alias])[0] for alias in aliases if alias]
