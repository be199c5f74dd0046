"""What an agent says when it is done: the bodies of `/complete-rollout` and `/update-reward`."""

import hashlib
import json
import math
from typing import Any

import msgspec

from rftkit.records import Cause, Failure, Status
from rftkit.runtime.bodies import convert, parse_json
from rftkit.runtime.errors import ApiError
from rftkit.runtime.rollouts.causes import NO_DETAILS
from rftkit.sdk.metrics import usable_metrics

_MAX_ID = 256
_MAX_REWARDS = 10_000
_AGENT_CAUSES = (
    *(Cause.AGENT_ERROR, Cause.ENVIRONMENT_ERROR, Cause.INVALID_REWARD),
    *(Cause.CANCELLED, Cause.SKIPPED, Cause.BAD_REQUEST),
)


class Report(msgspec.Struct, rename="pascal", kw_only=True):
    """The fields that both reports have, under the names that SageMaker gives them."""

    trajectory_id: str
    job_arn: str | None = None
    client_token: str | None = None

    @property
    def target(self) -> Status:
        """The status that the report asks for."""
        raise NotImplementedError

    @property
    def receipt(self) -> dict[str, str | None]:
        """Digests of what was said and of its token, by which a repeat is known."""
        said = msgspec.structs.replace(self, trajectory_id="", job_arn=None, client_token=None)
        # Without the metrics, a receipt that 0.1.0 stored still matches.
        content = [v for name, v in msgspec.structs.asdict(said).items() if name != "metrics"]
        token = self.client_token
        return {"content": _digest(content), "token": token and _digest(token)}

    def check(self) -> None:
        check_id(self.trajectory_id)


class CompleteRollout(Report, rename="pascal", kw_only=True):
    """The agent's report that it has finished, or failed."""

    status: str | None = None
    error: str | None = None
    cause: str | None = None
    metrics: Any = None

    @property
    def target(self) -> Status:
        return Status(self.status or "ready")

    @property
    def failure(self) -> Failure | None:
        if self.target is Status.READY:
            return None
        # A cause from a newer SDK must not cost us the report.
        cause = Cause(self.cause) if self.cause in _AGENT_CAUSES else Cause.AGENT_ERROR
        return Failure(cause, self.error or NO_DETAILS)

    def check(self) -> None:
        super().check()
        self.metrics = usable_metrics(self.metrics)
        if self.status is None:
            self.status = "ready"
        if self.status not in ("ready", "failed"):
            raise _violation(self.status, "status", "satisfy enum value set: [ready, failed]")


class UpdateReward(Report, rename="pascal", kw_only=True):
    """The agent's rewards: for the rollout or each turn in order, and for turns by response id."""

    rewards: list[float] = []
    turn_rewards: dict[str, float] = {}

    @property
    def target(self) -> Status:
        return Status.REWARD_RECEIVED

    def check(self) -> None:
        super().check()
        values = [*self.rewards, *self.turn_rewards.values()]
        if not values:
            raise ApiError("Rewards list cannot be empty", param="Rewards")
        if len(values) > _MAX_REWARDS:
            raise ApiError(f"A rollout takes at most {_MAX_REWARDS} rewards.", param="Rewards")
        if not math.isfinite(sum(map(abs, values))):
            raise ApiError("Rewards, and their sum, must be finite numbers.", param="Rewards")

    def merged(self, response_ids: list[str]) -> list[float]:
        """One reward for each of the turns received, when the agent rewarded single turns."""
        if len(self.rewards) > 1:
            # A wrong length is kept, for the trainer to report if it needs one per turn.
            merged = list(self.rewards)
        else:
            merged = [0.0] * (len(response_ids) - 1) + [sum(self.rewards, 0.0)]
        last = len(merged) - 1
        positions = {response_id: index for index, response_id in enumerate(response_ids)}
        for response_id, value in self.turn_rewards.items():
            merged[min(positions.get(response_id, last), last)] += value
        return merged


def parse_report(body: bytes, kind: type[Report]) -> Report:
    # Python's own parser reads the NaN, and the broken text, that Python's own writer sends.
    value = parse_json(body, json.loads)
    try:
        report = convert(value, kind)
    except (UnicodeError, OverflowError) as error:
        raise ApiError(f"The request is not valid: {error}") from None
    report.check()
    return report


def check_id(trajectory_id: str) -> None:
    if not 1 <= len(trajectory_id) <= _MAX_ID:
        raise _violation(trajectory_id, "trajectoryId", f"have length between 1 and {_MAX_ID}")


def _violation(value: str, field: str, constraint: str) -> ApiError:
    return ApiError(
        f"1 validation error detected: Value '{value[:300]}' at '{field}' failed to satisfy "
        f"constraint: Member must {constraint}"
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
