"""What the trainer itself asks of a vLLM server."""

import asyncio
from pathlib import PurePosixPath
from typing import Any

from rftkit.backends.serving.connection import Connection
from rftkit.backends.serving.sampler import SamplingFailed
from rftkit.errors import RunError, UsageError
from rftkit.records import Json

_START_WITH_LORA = (
    "Start vLLM with --enable-lora, a --max-lora-rank of at least train.lora_rank, and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment."
)
_SHARE_THE_FOLDER = (
    "The server must be able to read the run folder: if it sees it under another path, set "
    "backend.server_run_dir. `rftkit check` and `rftkit eval` work in a temporary folder instead, "
    "so for them remove that setting and point TMPDIR at a folder that has the same path on both "
    "sides."
)


class Client(Connection):
    def __init__(self, url: str, api_key: str, timeout: float) -> None:
        super().__init__(url, api_key)
        self._timeout = timeout

    async def answers(self) -> bool:
        return (await self._request("models"))[0] == 200

    async def models(self) -> list[Json]:
        """The base model under each of its names, and the adapters, which have a `parent`."""
        status, reply = await self._request("models")
        if status == 502:
            raise RunError(reply)
        try:
            return [{**card, "id": str(card["id"])} for card in reply["data"]]
        except (LookupError, TypeError):
            raise RunError(
                f"{self.url}/models answered {status} without a list of models. backend.url "
                "must be a vLLM server's address, ending in /v1."
            ) from None

    async def check_model(self, model: str, max_context: int | None) -> int:
        """Refuse a server with another model. Returns its context length, or 0 if it gives none."""
        cards = [card for card in await self.models() if not card.get("parent")]
        # The server may have the model in a folder, under the same last name.
        names = {str(card.get("root") or card["id"]) for card in cards}
        names |= {card["id"] for card in cards}
        if PurePosixPath(model).name not in {PurePosixPath(name).name for name in names}:
            raise UsageError(
                f"The server at {self.url} serves {', '.join(sorted(names)) or 'no model'}, but "
                f"`model` is {model}. Serve that model. If these are the same weights, start "
                f"vLLM with --served-model-name {model}."
            )
        window = int(cards[0].get("max_model_len") or 0)
        if max_context and window > max_context:
            raise UsageError(
                f"backend.max_context is {max_context}, but the server takes {window} tokens. "
                f"Start vLLM with --max-model-len {max_context}, or remove the setting."
            )
        return window

    async def load(self, name: str, path: str) -> None:
        body = {"lora_name": name, "lora_path": path}
        status, text = await self._request("load_lora_adapter", body)
        if status in (404, 405) and path not in text:
            raise RunError(f"The server at {self.url} cannot load adapters. {_START_WITH_LORA}")
        if status != 200:
            advice = {404: _SHARE_THE_FOLDER, 502: ""}.get(status, _START_WITH_LORA)
            raise RunError(f"vLLM could not load the adapter {path}: {text} {advice}")

    async def unload(self, name: str) -> None:
        status, text = await self._request("unload_lora_adapter", {"lora_name": name})
        if status not in (200, 404):
            raise RunError(f"vLLM could not unload the adapter {name}: {text}")

    async def sleep(self) -> None:
        """Move the weights to the host and drop the cache. Open requests wait, and then go on."""
        await self._control("sleep?level=1&mode=keep")

    async def wake_up(self) -> None:
        await self._control("wake_up")

    async def _control(self, route: str) -> None:
        status, text = await self._request(f"../{route}", {})  # it is not under /v1
        if status != 200:
            raise RunError(
                f"vLLM answered {status} to /{route}: {text} It must sleep during each "
                "update, since it does not fit beside the learner. Use a vLLM with sleep mode, a "
                'second card (backend.device = "cuda:1"), or backend.kind = "embedded".'
            )

    async def prompt_logprobs(self, name: str, tokens: list[int]) -> list[float]:
        """The logprob of each token but the first."""
        body = {"model": name, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        status, reply = await self._request("completions", body)
        try:
            scored = zip(tokens[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [float(entry[str(token)]["logprob"]) for token, entry in scored]
        except (LookupError, TypeError, ValueError):
            raise RunError(
                f"vLLM answered {status} to a first request, without the logprobs of its prompt: "
                f"{str(reply)[:500]}"
            ) from None

    async def _request(self, route: str, body: Json | None = None) -> tuple[int, Any]:
        """The status, and the reply or else the error's message. It is 502 if nothing answers."""
        try:
            async with asyncio.timeout(self._timeout):
                return 200, await self.call(route, body)
        except TimeoutError:
            return 502, f"{self.url} did not answer in {self._timeout:g} s (backend.timeout)."
        except SamplingFailed as error:
            if error.status in (401, 403):
                refused = f"The server at {self.url} answered {error.status}."
                raise RunError(f"{refused} Set VLLM_API_KEY to its key.") from None
            return error.status, f"{str(error).rstrip('.')}."
