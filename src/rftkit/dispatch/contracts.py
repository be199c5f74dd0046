"""The request formats that `agent.contract` names: SageMaker's, and agentcore-rl-toolkit's two."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tenacity

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.host.threads import in_thread
from rftkit.dispatch.outcomes import DispatchFailed, Outcome, Replied, outcome_of
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError
from rftkit.records import Cause, Failure, Json

Send = Callable[[Json], Awaitable[Any]]
"""Posts to this rollout's host and returns its decoded reply, or raises `DispatchFailed`."""

# AgentCore ends a synchronous call after 15 minutes.
_LONGEST_CALL = 840


class Contract:
    """How a rollout is sent and its result fetched. This is SageMaker's: one call, one reply."""

    async def start(self) -> None:
        """Check whatever the contract needs besides the agent."""

    async def run(self, assignment: Assignment, send: Send) -> Outcome:
        return outcome_of(await send(assignment.payload()))


class ToolkitConfigContract(Contract):
    """`AgentCoreRuntimeApp`: the row and `_config` go in, and the result comes back over HTTP."""

    async def run(self, assignment: Assignment, send: Send) -> Outcome:
        envelope = {"version": 1, "invocation_id": assignment.rollout_id}
        start = {**envelope, "operation": "start", "background": assignment.timeout > _LONGEST_CALL}
        state = await send(
            {**assignment.task.row, "_config": _model(assignment), "_agentcore_runtime": start}
        )
        if not isinstance(state, dict) or state.get("invocation_id") != assignment.rollout_id:
            return outcome_of(state)  # A plain app ignores the envelope.
        if _in_progress(state):
            get = partial(send, {"_agentcore_runtime": {**envelope, "operation": "get"}})
            state = await _poll(get, _in_progress)
        if state.get("status") != "completed":
            return Failure(
                Cause.DISPATCH_ERROR, f"The host lost the rollout ({state.get('status')})."
            )
        if "error" in state:
            return Failure(Cause.AGENT_ERROR, str(state["error"]))
        return outcome_of(state.get("result"))


class ToolkitRolloutContract(Contract):
    """`AgentCoreRLApp`: the row and `_rollout` go in, and the result appears in S3."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket

    async def start(self) -> None:
        from rftkit.dispatch.aws import AWS_ERRORS, connect

        self._s3 = await in_thread(connect, "s3", region=None, read_timeout=60, attempts=5)
        try:
            await in_thread(self._s3.head_bucket, Bucket=self._bucket)
        except AWS_ERRORS as error:
            raise UsageError(
                f"Cannot read the bucket {self._bucket}: {error}. Check agent.s3_bucket, and that "
                "the trainer is allowed s3:ListBucket and s3:GetObject on it."
            ) from None

    async def run(self, assignment: Assignment, send: Send) -> Outcome:
        rollout = {
            **_model(assignment),
            "sampling_params": assignment.payload()["inference_params"],
            "exp_id": assignment.job_arn.rpartition("/")[2],
            "input_id": assignment.rollout_id,
            "s3_bucket": self._bucket,
        }
        receipt = await send({**assignment.task.row, "_rollout": rollout})
        if not isinstance(receipt, dict) or not isinstance(receipt.get("result_key"), str):
            raise DispatchFailed(
                Cause.DISPATCH_ERROR,
                "The agent's reply names no result in S3, so it is not a `rollout_entrypoint`. "
                "Check agent.contract.",
            )
        fetch = partial(in_thread, self._fetch, receipt["result_key"])
        result = await _poll(fetch, lambda result: result is None)
        if result.get("status_code", 200) != 200:
            return Failure(Cause.AGENT_ERROR, str(result.get("stop_reason")))
        rewards = result.get("rewards")
        last = rewards[-1] if isinstance(rewards, list) and rewards else rewards
        outcome = outcome_of({"reward": last})
        return replace(outcome, result=result) if isinstance(outcome, Replied) else outcome

    def _fetch(self, key: str) -> Any:
        try:
            body = self._s3.get_object(Bucket=self._bucket, Key=key)["Body"]
        except self._s3.exceptions.NoSuchKey:
            return None
        with body:
            return json.load(body)


def contract_for(settings: AgentSettings) -> Contract:
    if settings.s3_bucket is not None:
        return ToolkitRolloutContract(settings.s3_bucket)
    return ToolkitConfigContract() if settings.contract == "toolkit_config" else Contract()


def _model(assignment: Assignment) -> Json:
    if assignment.is_productions:  # Told of no model, the agent uses its own.
        return {}
    return {
        "base_url": f"{assignment.url}/v1",
        "model_id": assignment.model_name,
        "api_key": assignment.wire_id,
    }


def _in_progress(state: Json) -> bool:
    return state.get("status") == "in_progress"


async def _poll(fetch: Callable[[], Awaitable[Any]], is_pending: Callable[[Any], bool]) -> Any:
    """Repeat `fetch` with back-off until it has a result. The rollout's deadline cancels it."""

    @tenacity.retry(
        retry=tenacity.retry_if_result(is_pending),
        wait=tenacity.wait_exponential(multiplier=0.1, exp_base=1.5, max=5),
    )
    async def attempt() -> Any:
        return await fetch()

    return await attempt()
