"""The `art-serverless` kind: ART's `ServerlessBackend`, on GPUs that Weights & Biases hosts.

The service cannot tell a repeated request from a new one. So each job is written down before it is
sent, and is sent again only once the service has said that it failed.
"""

import asyncio
import dataclasses
import os
from collections.abc import AsyncIterator, Awaitable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import art
import httpx
import openai

from rftkit.backends.art.patching import replace
from rftkit.backends.art_driver import ArtDriver
from rftkit.backends.kinds import KINDS
from rftkit.backends.protocol import Backend, Serving, Update, sampled_tokens
from rftkit.backends.remote import RemoteJob, RemoteRecord
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.chat.formats import AUTO
from rftkit.errors import RftError, RunError, UsageError
from rftkit.keys import read_key, without_key
from rftkit.records import Comparison, SupervisedBatch, SupervisedTurn

_POLL_SECONDS = 2.0
_TRANSIENT_ERRORS = openai.APIConnectionError, openai.InternalServerError, openai.RateLimitError
_RESUME = "Run the same command to go on."


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    key = read_key("WANDB_API_KEY")
    # Left in the environment, it would also make ART open a run at Weights & Biases.
    del os.environ["WANDB_API_KEY"]
    backend = art.ServerlessBackend(api_key=key, base_url=settings.url)
    return ServerlessDriver(backend, model, settings.timeout, learner, run_dir)


class ServerlessDriver(ArtDriver):
    """Puts a deadline on every call, and never submits a batch that may already be training."""

    def __init__(
        self, backend: Any, model: str, timeout: float, learner: LearnerSettings, run_dir: Path
    ) -> None:
        for key in learner.model_dump(include={"lora_rank", "lora_alpha"}, exclude_defaults=True):
            raise UsageError(f"train.{key} is set, but the service chooses it. Remove the setting.")
        super().__init__(backend, model, learner, run_dir, KINDS["art-serverless"].capabilities)
        self._run_dir = run_dir
        self._client, self._timeout = backend._client, timeout
        self._create_job = {
            kind: replace(self._jobs(kind), "create", partial(self._submit, kind))
            for kind in (False, True)
        }
        if learner.kl_penalty:
            self.always_kept = {0}
            self._keywords |= {
                "kl_penalty_reference_step": 0,
                "kl_penalty_source": "current_learner",
            }

    async def start(self, chat_format: str = AUTO) -> Serving:
        # Read only now, since the mirror may have just restored it.
        self._record = RemoteRecord(self._run_dir)
        self._record.save()
        self._model.run_name = self._record.state.name
        async with self._calling("starting", UsageError):
            serving = await super().start(chat_format)
        async with self._calling("finishing the last update"):
            if self._record.state.job:
                await self._wait_for_job(self._record.state.job)
            self._step = await self._model.get_step()
        return dataclasses.replace(serving, policy=self._policy_at(self._step))

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update:
        return await self._as_job(super().train(groups, learning_rate), sampled_tokens(groups))

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        if not find_spec("wandb"):
            raise UsageError(
                "A warm start on art-serverless uploads its transcripts to Weights & Biases. "
                "Run: pip install wandb"
            )
        return await super().turn_problems(turns)

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> Update:
        return await self._as_job(super().train_supervised(batches), 0)

    async def _as_job(self, training: Awaitable[Update], tokens: int) -> Update:
        async with self._calling("training"):
            try:
                update = await training
            except RftError:
                raise
            except Exception:
                # Whatever went wrong with a reply, only the service knows how the job ended.
                if not (job := self._record.state.job):
                    raise
                if failure := await self._wait_for_job(job):
                    raise RunError(
                        f"The service's training job failed: {self._redact(failure)}. {_RESUME}"
                    ) from None
                policy = self._policy_at(await self._model.get_step())
                update = Update(policy, tokens, {})
        self._record.save(job=None)
        self._step = update.policy.step
        return update

    async def prune(self, keep: Collection[int]) -> None:
        async with self._calling("deleting checkpoints"):
            await super().prune({*keep, self._step})

    async def close(self) -> None:
        if self._model.id and self._record.state.throwaway:
            with suppress(openai.APIError, TimeoutError):
                await asyncio.wait_for(self._client.models.delete(model_id=self._model.id), 30)
        await super().close()

    def _jobs(self, supervised: bool) -> Any:
        return self._client.sft_training_jobs if supervised else self._client.training_jobs

    async def _submit(self, supervised: bool, /, **request: Any) -> Any:
        self._record.save(job=RemoteJob(after_step=self._step, supervised=supervised))
        try:
            job = await self._create_job[supervised](**request)
        except openai.APIError as error:
            if _never_accepted(error):
                self._record.save(job=None)
            raise
        self._record.save(job=RemoteJob(after_step=self._step, supervised=supervised, id=job.id))
        return job

    async def _wait_for_job(self, job: RemoteJob) -> str | None:
        """Wait for a job that ART is not following. The result is why it failed, if it did."""
        while True:
            with suppress(*_TRANSIENT_ERRORS):
                event = await self._final_event(job)
                if event or await self._model.get_step() > job.after_step:
                    break
            await asyncio.sleep(_POLL_SECONDS)
        self._record.save(job=None)
        if event and event.type == "training_failed":
            return str(event.data.get("error_message") or "it gave no reason").rstrip(".")
        return None

    async def _final_event(self, job: RemoteJob) -> Any:
        if job.id:
            with suppress(openai.NotFoundError):  # its checkpoint may outlive its events
                async for event in self._jobs(job.supervised).events.list(training_job_id=job.id):
                    if event.type in ("training_ended", "training_failed"):
                        return event
        return None

    @asynccontextmanager
    async def _calling(self, doing: str, kind: type[RftError] = RunError) -> AsyncIterator[None]:
        """Gives the block a deadline, which ART's polling lacks, and puts its errors in words."""
        service = f"The service at {self._client.base_url}"
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            late = f"{service} was still {doing} after {self._timeout:g} s (backend.timeout)."
            raise RunError(f"{late} {self._timeout_advice()}") from None
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise kind(
                f"{service} refused the key: {self._redact(error.message)}. Check WANDB_API_KEY."
            ) from None
        except openai.APIError as error:
            advice = (
                "Check backend.url and that it offers the model." if kind is UsageError else _RESUME
            )
            reason = self._redact(error.message).rstrip(".")
            raise kind(f"{service} failed while {doing}: {reason}. {advice}") from None

    def _timeout_advice(self) -> str:
        if not (job := self._record.state.job):
            return _RESUME
        known = f"Job {job.id} has not ended" if job.id else "Its reply to the last batch was lost"
        return (
            f"{known}, so the batch is not sent again. The same command waits for it once more. "
            f"If the service shows no job running for {self._record.state.name}, first set "
            f'"job" to null in {self._record.path}.'
        )

    def _redact(self, text: str) -> str:
        return without_key(text, self._client.api_key)[:1000]


def _never_accepted(error: openai.APIError) -> bool:
    """Whether the service surely made no job. After a 5xx from a proxy, it may have."""
    if isinstance(error, openai.APIStatusError):
        return 400 <= error.status_code < 500 and error.status_code not in (408, 409, 499)
    return isinstance(error.__cause__, (httpx.ConnectError, httpx.ConnectTimeout))
