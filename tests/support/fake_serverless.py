"""ART's hosted training service on loopback, with an embedded backend for each of its models."""

import asyncio
import itertools
import json
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from unittest.mock import MagicMock

import art
from aiohttp import web

from rftkit.backends import LearnerSettings
from rftkit.chat.formats import calls_in_text
from rftkit.records import SupervisedBatch, SupervisedTurn
from tests.support.backends import served

KEY = "dummy-hosted-key"
_LOSS = ("loss_fn", "importance_sampling_level", "epsilon", "epsilon_high", "kl_penalty_coef")
_NAMES = {"loss": "loss", "entropy": "entropy", "gradient_norm": "grad_norm", "kl": "kl_policy_ref"}


class HostedService:
    """Set `fault` to spoil the next job, and clear `unblocked` to hold jobs in the queue.

    `variables` are its server's defaults for a chat template.
    """

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.models, self.jobs, self.requests, self.variables = {}, {}, [], {}
        self.fault, self.dropped_fields, self.gradient_steps = None, (), 1
        self.unblocked = asyncio.Event()
        self.unblocked.set()
        self._work = []

    def steps(self, name):
        return sorted(self.models[name].backend._learner.steps)

    def artifacts(self):
        """Stands in for W&B's client, through which ART uploads the data of a supervised job."""

        def add_file(path, name):
            self.uploaded = [json.loads(line) for line in Path(path).read_text().splitlines()]

        wandb = MagicMock()
        wandb.artifact.return_value.add_file = add_file
        return wandb

    @web.middleware
    async def _authorise(self, request, handler):
        if (given := request.headers.get("Authorization")) != f"Bearer {KEY}":
            return web.json_response({"error": {"message": f"Unknown key {given}"}}, status=401)
        return await handler(request)

    async def _create(self, request):
        body = await request.json()
        if (name := body["name"]) not in self.models:
            serving = served(body["base_model"], self._folder / name, LearnerSettings())
            self.models[name] = await self._stack.enter_async_context(serving)
        return web.json_response({**body, "id": name, "entity": "team", "run_id": None})

    async def _delete(self, request):
        del self.models[request.match_info["id"]]
        return web.Response(status=204)

    async def _checkpoints(self, request):
        steps = sorted(self.steps(request.match_info["id"]), reverse="order" in request.query)
        return _page(request, [{"id": str(step), "step": step, "metrics": {}} for step in steps])

    async def _prune(self, request):
        name, doomed = request.match_info["id"], (await request.json())["steps"]
        await self.models[name].driver.prune(set(self.steps(name)) - set(doomed))
        return web.json_response({"deleted_count": len(doomed), "not_found_steps": []})

    async def _chat(self, request):
        body = await request.json()
        name, _, step = body["model"].rpartition("/")[2].partition(":step")
        body["chat_template_kwargs"] = self.variables | body.get("chat_template_kwargs", {})
        status, reply = await self.models[name].post({**body, "model": f"policy@{step}"})
        if status == 200:
            self._read_as_art_does(name, reply["choices"][0])
        for part, field in itertools.product(
            [reply, *reply.get("choices", ())], self.dropped_fields
        ):
            part.pop(field, None)
        return web.json_response(reply, status=status)

    def _read_as_art_does(self, name, choice):
        """Its vLLM has the parser for Hermes whatever the model, and none for thinking."""
        words = self.models[name].backend.template.tokenizer
        content, calls = calls_in_text(words.decode(choice["token_ids"], skip_special_tokens=True))
        choice["message"] = {"role": "assistant", "content": content, "tool_calls": calls}
        if calls or choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "tool_calls" if calls else "stop"

    async def _submit(self, request):
        fault, self.fault = self.fault, None
        if fault == "refused":
            return web.json_response({"error": {"message": "Over quota"}}, status=429)
        if fault != "request lost":
            self.requests.append(body := await request.json())
            events = self.jobs[f"job-{len(self.requests)}"] = []
            self._work.append(asyncio.create_task(self._train(body, events, fault)))
        if fault == "bad gateway":
            return web.Response(status=502)
        if fault in ("reply lost", "request lost"):
            request.transport.abort()
        return web.json_response({"id": f"job-{len(self.requests)}"})

    async def _train(self, body, events, fault):
        def tell(kind, **data):
            events.append({"id": str(len(events)), "type": kind, "data": data})

        await self.unblocked.wait()
        if fault == "failed":
            return tell("training_failed", error_message="The GPU fell over")
        tell("training_started", num_sequences=self.gradient_steps)
        if "training_data_url" in body:
            chats = (row["messages"] for row in self.uploaded)
            turns = [SupervisedTurn(each[:-1], None, {}, each[-1]) for each in chats]
            batch = SupervisedBatch(turns, body["config"]["learning_rate"][0])
            found = await self.models[body["model_id"]].backend.train_supervised([batch])
            tell("gradient_step", loss=found["loss"])
            return tell("training_ended")
        config = body["experimental_config"]
        try:
            result = await self.models[body["model_id"]].backend.train(
                None,
                [art.TrajectoryGroup.model_validate(group) for group in body["trajectory_groups"]],
                **{key: config[key] for key in ("learning_rate", *_LOSS)},
            )
        except Exception as error:  # or the test would wait for ever
            return tell("training_failed", error_message=repr(error))
        found = result.metrics
        tell("gradient_step", **{to: found[name] for name, to in _NAMES.items() if name in found})
        return tell("training_ended")

    async def _events(self, request):
        return _page(request, self.jobs[request.match_info["id"]])


def _page(request, items):
    ids = [item["id"] for item in items]
    start = ids.index(request.query["after"]) + 1 if "after" in request.query else 0
    return web.json_response({"data": items[start:], "has_more": False})


@asynccontextmanager
async def hosted_service(folder):
    async with AsyncExitStack() as stack:
        service = HostedService(folder, stack)
        app = web.Application(middlewares=[service._authorise], client_max_size=1 << 26)
        app.router.add_post("/v1/chat/completions", service._chat)
        app.router.add_post("/v1/preview/models", service._create)
        app.router.add_delete("/v1/preview/models/{id}", service._delete)
        app.router.add_get("/v1/preview/models/{id}/checkpoints", service._checkpoints)
        app.router.add_delete("/v1/preview/models/{id}/checkpoints", service._prune)
        for jobs in ("/v1/preview/training-jobs", "/v1/preview/sft-training-jobs"):
            app.router.add_post(jobs, service._submit)
            app.router.add_get(jobs + "/{id}/events", service._events)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        service.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        try:
            yield service
        finally:
            for work in service._work:
                work.cancel()
            await runner.cleanup()
