"""What a learner starts from: a base model, and perhaps a PEFT adapter with a chat template."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.integrity import ADAPTER_FILES, TEMPLATE_FILE
from rftkit.backends.settings import MAX_RANK, LearnerSettings
from rftkit.backends.stacked_adapter import check_first_adapter, is_stacked, widest_rank
from rftkit.errors import UsageError


class _AdapterConfig(BaseModel):
    base_model_name_or_path: str | None = None
    r: int = Field(ge=1, le=MAX_RANK)
    lora_alpha: float
    rank_pattern: dict[str, int] | None = None
    target_modules: list[str] | str | None = None


@dataclass(frozen=True)
class StartingPoint:
    """`learner` has the run's real rank and first adapter. `template` replaces the base model's."""

    base: str
    learner: LearnerSettings
    template: str | None = None

    @classmethod
    def of(cls, model: str, learner: LearnerSettings, checkpoints: Checkpoints) -> "StartingPoint":
        """`model` may be an adapter's folder. A run that has checkpoints goes by its newest."""
        changes: dict[str, Any] = {}
        given = Path(model)
        if (Path(model) / ADAPTER_FILES[0]).is_file() and not Path(model, "config.json").is_file():
            changes["init_adapter"] = learner.init_adapter or model
            if not (base := _config_in(Path(model)).base_model_name_or_path):
                raise UsageError(
                    f"The adapter in {model} names no base model. Set `model` to that, and "
                    "train.init_adapter to this folder."
                )
            model = base
        folder = None
        if steps := checkpoints.steps():
            folder = checkpoints.open(steps[-1], only=ADAPTER_FILES[:1])
            config = _config_in(folder)
            changes |= {"lora_rank": config.r, "lora_alpha": int(config.lora_alpha)}
            if is_stacked(config.target_modules):
                check_first_adapter(given)
                folder = given  # which has its template
        elif first := changes.get("init_adapter", learner.init_adapter):
            config = _config_in(folder := Path(first))
            rank = max(learner.lora_rank, config.r, *(config.rank_pattern or {}).values())
            # The ratio of the two scales every update, so it stays as the user set it.
            alpha = round(learner.lora_alpha * rank / learner.lora_rank)
            changes |= {"lora_rank": rank, "lora_alpha": alpha}
        template = template_in(folder) if folder else None
        return cls(model, learner.model_copy(update=changes), template)


def template_in(folder: Path) -> str | None:
    """The chat template that an adapter was saved with, in either place that tokenizers use."""
    if (path := folder / TEMPLATE_FILE).is_file():
        return path.read_text(encoding="utf-8")
    if (path := folder / "tokenizer_config.json").is_file():
        try:
            template = json.loads(path.read_bytes()).get("chat_template")
        except ValueError as error:
            raise UsageError(f"{path} is not JSON ({error}). Mend or remove it.") from None
        return template if isinstance(template, str) else None
    return None


def _config_in(folder: Path) -> _AdapterConfig:
    try:
        config = _AdapterConfig.model_validate_json((folder / ADAPTER_FILES[0]).read_bytes())
        if not is_stacked(config.target_modules):
            return config
        rank = widest_rank(folder)
        alpha = round(config.lora_alpha * rank / config.r)
        return config.model_copy(update={"r": rank, "lora_alpha": alpha})
    except OSError as error:
        problem = f"{ADAPTER_FILES[0]}: {error.strerror}"
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(map(str, [ADAPTER_FILES[0], *first["loc"], first["msg"]]))
    raise UsageError(f"{folder} is not a readable PEFT adapter of the LoRA kind. {problem}.")
