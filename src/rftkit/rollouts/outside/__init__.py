"""The models that are measured or imitated: the agent's own provider, or one that is named."""

from rftkit.config.schema import Config
from rftkit.errors import UsageError
from rftkit.llm import LlmSettings
from rftkit.rollouts.outside.named import NamedModel
from rftkit.rollouts.outside.production import Production
from rftkit.runtime.model.outside_model import OutsideModel
from rftkit.sdk.payload import PRODUCTION
from rftkit.tasks import BUILT_IN_AGENT

__all__ = ["OutsideModel", "outside_model", "require_deployed_agent"]


def outside_model(
    name: str, api_base: str | None = None, api_key_env: str | None = None, setting: str = "--model"
) -> OutsideModel:
    """`setting` is the option that gave the name, for errors."""
    if name != PRODUCTION:
        settings = LlmSettings.model_construct(
            model=name, api_base=api_base, api_key_env=api_key_env
        )
        return NamedModel(settings, setting)
    if api_base or api_key_env:
        raise UsageError(
            "`production` is the agent as it is deployed, with its own address and key. Leave out "
            f"the API base and the key's variable, or name a model, as in {setting} openai/gpt-4.1."
        )
    return Production()


def require_deployed_agent(model: OutsideModel, config: Config) -> None:
    """Refuses `production` where no agent of the user's runs."""
    if model.name != PRODUCTION:
        return
    if config.tasks.transcripts:
        reason = "these tasks are replayed turns, which run no agent"
    elif config.agent.target == BUILT_IN_AGENT:
        reason = "the built-in agent has no provider of its own"
    else:
        return
    raise UsageError(
        f"`production` is your agent as it is deployed, but {reason}. Name a model in its place, "
        "such as openai/gpt-4.1."
    )
