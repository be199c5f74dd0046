"""Failed rollouts in words: what happened, and what to change."""

from collections import Counter
from collections.abc import Mapping

from rftkit.store import Cause, Failure

_ADVICE = {
    Cause.AGENT_ERROR: "Mend the agent, or set agent.error_reward if the model is to blame.",
    Cause.INVALID_REWARD: "A reward is a finite number, or a list of them.",
    Cause.NO_REWARD: 'Return {"reward": ...} from the handler, or add a [judge] table.',
    Cause.NO_MODEL_CALL: (
        "Wrap the agent's client with an rftkit adapter. A remote agent must be able to reach the "
        "runtime: see runtime.host and runtime.public_url. A slow starter needs a longer "
        "agent.first_call_timeout."
    ),
    Cause.CANCELLED: "Something cancelled the handler before it finished.",
    Cause.TIMEOUT: "Find what the agent waits for, or raise agent.timeout.",
    Cause.DISPATCH_ERROR: "Check that agent.target is up and can be reached.",
    Cause.UPSTREAM_ERROR: "The model server is at fault.",
    Cause.INTERRUPTED: "",
    Cause.PROMPT_TOO_LONG: "Shorten the prompt, or use a model with a longer context.",
    Cause.OUT_OF_TOKENS: "Raise sampling.max_tokens, or reward a reply that was cut short.",
    Cause.CONTEXT_OVERFLOW: "Shorten tool results, or use a model with a longer context.",
}
_NAMED = 3


def count_by_cause(failures: Mapping[str, Failure]) -> dict[str, int]:
    return dict(Counter(failure.cause.value for failure in failures.values()).most_common())


def explain(failures: Mapping[str, Failure]) -> list[str]:
    """A sentence or three for each cause, the commonest first. Keys are rollout ids."""
    lines = []
    for name, count in count_by_cause(failures).items():
        ids = [id_ for id_, failure in failures.items() if failure.cause.value == name]
        named = ", ".join(ids[:_NAMED] + ["..."] * (count > _NAMED))
        error = failures[ids[0]].error.strip().removesuffix(".")
        lines.append(
            f"{count} rollout{'s' * (count > 1)} failed with {name} ({named}): "
            f"{error}. {_ADVICE[Cause(name)]}"
        )
    return lines
