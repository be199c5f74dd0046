"""How a run turns requests into prompts. It is fixed when the run begins, even across releases."""

from rftkit.chat.formats import AUTO, FIRST_RELEASE, SECOND_RELEASE
from rftkit.errors import UsageError
from rftkit.records import Json
from rftkit.runtime.options import PROMPT_FORMAT, THINKING_FIELDS, RequestOptions
from rftkit.store import Store

_DROPPED_IN_FORMAT_1 = (
    *THINKING_FIELDS,
    *("tools.strict", "tools.input_examples", "tools.output_schema", "messages.refusal"),
    *("messages.content.is_error", "messages.content.status"),
)
_KEEPS_ITS_PROMPTS = (
    "this run began under rftkit 0.1.0, which dropped it, and a run keeps its prompts. To have it "
    "applied, start a new run with this one's weights as train.init_adapter."
)
_COOKBOOK_HAS_NO_SWITCH = (
    "this run began under rftkit 0.2.0, when the tinker backend had no switch for thinking."
)


def request_options(config: Json, prompt_format: int, store: Store | None) -> RequestOptions:
    """The runtime's options for a stored config. `store` is that of a run that has begun."""
    if prompt_format > PROMPT_FORMAT:
        raise UsageError(
            "This run began under a newer rftkit, which builds its prompts in another way. "
            "Upgrade rftkit."
        )
    kind = config["backend"]["kind"]
    if prompt_format == 1:
        applied = kind != "embedded" and store and _sent_template_kwargs(store)
        names = _DROPPED_IN_FORMAT_1 + ("chat_template_kwargs",) * (not applied)
        ignored = dict.fromkeys(names, _KEEPS_ITS_PROMPTS)
        return RequestOptions(
            fix_roles=False, ignored=ignored, chat_format=FIRST_RELEASE, prompt_format=1
        )
    options = config["model_options"]
    # What "auto" found is kept, since a later release may know more families.
    name = store.run().get("chat_format", FIRST_RELEASE) if store else options["chat_format"]
    if prompt_format == 2 and name == AUTO:
        name = SECOND_RELEASE
    ignored = {}
    if kind == "tinker" and name == SECOND_RELEASE:
        ignored = dict.fromkeys(THINKING_FIELDS, _COOKBOOK_HAS_NO_SWITCH)
    variables = options["chat_template_kwargs"]
    return RequestOptions(variables, ignored=ignored, chat_format=name, prompt_format=prompt_format)


def recorded_options(store: Store) -> RequestOptions:
    """The request options that a run was trained with."""
    record = store.run()
    return request_options(record["config"], record.get("prompt_format", 1), store)


def _sent_template_kwargs(store: Store) -> bool:
    """Whether `chat_template_kwargs` reached the model server. In 0.1.0 the adapter decided."""
    turns = next(filter(None, (store.trajectory(r.id).turns for r in store.rollouts())), [])
    return any("chat_template_kwargs" in turn.request for turn in turns)
