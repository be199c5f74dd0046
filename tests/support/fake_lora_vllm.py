"""vLLM's routes for token ids and adapters, with a real model behind them.

Its replies and refusals are those of a real vLLM 0.32.0.
"""

import json
from collections import deque
from itertools import count
from pathlib import Path

import llguidance
import torch
from aiohttp import web
from llguidance.hf import from_tokenizer
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.fake_vllm import Error, ThreadedServer, error_response

_IMPOSSIBLE = -9999.0


class LoraVllm(ThreadedServer):
    """`mode` is vLLM's --logprobs-mode, and it skips an adapter's layers whose name has `ignored`.

    Without `applies_grammars` it is a server with a reasoning parser, which waits for a thought to
    end. `script` holds the token ids of the next replies, which no model or grammar has a say in.
    `spoken` holds texts that the next replies are steered to, with their true logprobs.
    """

    def __init__(
        self,
        model,
        mode="processed_logprobs",
        key=None,
        lora_routes=True,
        max_rank=16,
        ignored=None,
        applies_grammars=True,
    ):
        self.base, self.mode, self.key, self.ignored = model, mode, key, ignored
        self.lora_routes, self.max_rank = lora_routes, max_rank
        self.applies_grammars = applies_grammars
        self.script, self.spoken, self.mounts, self.requests = deque(), deque(), {}, []
        self.words = AutoTokenizer.from_pretrained(model)
        self._networks = {model: AutoModelForCausalLM.from_pretrained(model)}
        self.window = self._networks[model].config.max_position_embeddings
        self._unfinished = {}

    @property
    def models(self):
        return list(self._networks)

    def routes(self):
        routes = [web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)]
        if self.lora_routes:
            routes.append(web.post("/v1/load_lora_adapter", self._load))
            routes.append(web.post("/v1/unload_lora_adapter", self._unload))
        return routes

    def add_adapter(self, name, folder):
        network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(self.base), folder)
        for key, weight in network.named_parameters():
            if self.ignored and self.ignored in key and "lora_B" in key:
                weight.data.zero_()
        self._networks[name] = network.eval()

    async def _models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        base, *adapters = self.models
        cards = [{"id": base, "root": base, "parent": None, "max_model_len": self.window}]
        cards += [{"id": name, "parent": base, "max_model_len": None} for name in adapters]
        return web.json_response({"object": "list", "data": cards})

    async def _load(self, request):
        body = await request.json()
        name, path = body["lora_name"], body["lora_path"]
        if name in self.models and not body.get("load_inplace"):
            message = f"The lora adapter '{name}' has already been loaded."
            return error_response(Error(400, message, type="InvalidUserInput"))
        folder = path
        for inside, outside in self.mounts.items():
            folder = path.replace(inside, outside) if path.startswith(inside) else "/absent"
        if not Path(folder, "adapter_config.json").is_file():
            message = f"Loading lora {name} failed: No adapter found for {path}"
            return error_response(Error(404, message, type="NotFoundError"))
        if json.loads(Path(folder, "adapter_config.json").read_bytes())["r"] > self.max_rank:
            return error_response(Error(500, "LoRA rank is greater than max_lora_rank."))
        self.add_adapter(name, folder)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload(self, request):
        if (name := (await request.json())["lora_name"]) not in self.models:
            return error_response(Error(404, f"The lora adapter '{name}' cannot be found."))
        del self._networks[name]
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        if refusal := self._refusal(body):
            return error_response(refusal)
        with torch.no_grad():
            choice = self._choice(body)
            if "prompt_logprobs" in body:
                choice["prompt_logprobs"] = self._prompt_logprobs(body)
        return web.json_response({"object": "text_completion", "choices": [choice]})

    def _refusal(self, body):
        if body["model"] not in self.models:
            return Error(404, f"The model `{body['model']}` does not exist.", type="NotFoundError")
        size, problem = len(body["prompt"]), None
        if size > self.window:
            problem = (
                f"This model's maximum context length is {self.window} tokens. However, your "
                f"prompt contains {size} input tokens."
            )
        elif size == self.window:
            problem = "max_tokens must be at least 1, got 0."
        elif len(body.get("stop", ())) > 4:
            problem = "List should have at most 4 items after validation"
        return problem and Error(400, problem, type="BadRequestError")

    def _prompt_logprobs(self, body):
        prompt = body["prompt"]
        logits = self._networks[body["model"]](torch.tensor([prompt]), use_cache=False).logits[0]
        scores = logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
        entries = zip(prompt[1:], scores, strict=True)
        return [None, *({str(token): {"logprob": score}} for token, score in entries)]

    def _choice(self, body):
        prompt, tokens, rivals = body["prompt"], [], []
        room = min(body["max_tokens"], self.window - len(prompt))
        ends = {self.words.eos_token_id, *body.get("stop_token_ids", ())}
        wanted, is_scripted = self._wanted(prompt)
        draws = self._scripted(wanted) if is_scripted else self._sampled(body, wanted)
        reason = "length"
        for _, (token, scores) in zip(range(room), draws, strict=False):
            tokens.append(token)
            rivals.append(scores)
            tail = self.words.decode(tokens[-40:]) if body.get("stop") else ""
            if token in ends or any(text in tail for text in body.get("stop", ())):
                reason = "stop"
                break
        # The caller may throw the last of these away, and go on from any before.
        for kept in range(1, min(len(tokens) + 1, len(wanted))) if self._may_go_on(body) else ():
            self._unfinished[(*prompt, *tokens[:kept])] = wanted[kept:], is_scripted
        logprobs = {
            "token_logprobs": [scores[token] for token, scores in zip(tokens, rivals, strict=True)],
            "top_logprobs": [{f"token_id:{t}": s for t, s in each.items()} for each in rivals],
        }
        return {
            "text": self.words.decode(tokens),
            "finish_reason": reason,
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": logprobs if "logprobs" in body else None,
        }

    def _may_go_on(self, body):
        return body.get("stop") or "structured_outputs" in body

    def _wanted(self, prompt):
        if rest := self._unfinished.pop(tuple(prompt), None):
            return rest
        if self.script:
            return self.script.popleft(), True
        if self.spoken:
            return [*self.words.encode(self.spoken.popleft()), self.words.eos_token_id], False
        return [], False

    def _scripted(self, tokens):
        return ((token, {token: 0.0}) for token in tokens)

    def _sampled(self, body, wanted):
        """Each token, with the logprobs of itself and its likeliest rivals."""
        network, tokens = self._networks[body["model"]], list(body["prompt"])
        matcher, temperature = self._matcher(body), body.get("temperature", 1)
        for position in count():
            raw = network(torch.tensor([tokens]), use_cache=False).logits[0, -1]
            if matcher:  # In either mode, logprobs come after the mask.
                mask = matcher.compute_bitmask()
                raw[[t for t in range(len(raw)) if not mask[t // 8] >> t % 8 & 1]] = -torch.inf
            biased = raw.clone()
            for token, bias in body.get("logit_bias", {}).items():
                biased[int(token)] += bias
            processed = _nucleus(biased / (temperature or 1), body.get("top_p", 1))
            token = (
                processed.softmax(-1).multinomial(1) if temperature else biased.argmax()
            ).item()
            if position < len(wanted) and raw[wanted[position]].isfinite():
                token = wanted[position]
            shown = processed if self.mode.startswith("processed") else raw
            shown = shown if self.mode.endswith("logits") else shown.log_softmax(-1)
            listed = [token, *shown.topk(body.get("logprobs", 0)).indices.tolist()]
            yield token, {each: max(shown[each].item(), _IMPOSSIBLE) for each in listed}
            tokens.append(token)
            assert not matcher or matcher.consume_token(token)

    def _matcher(self, body):
        """vLLM's own engine for grammars knows only the tokenizer's token for a reply's end."""
        if "structured_outputs" not in body or not self.applies_grammars:
            return None
        source = body["structured_outputs"]["grammar"]
        assert source.startswith("%llguidance"), "vLLM would give it to xgrammar."
        words = from_tokenizer(self.words, self._networks[self.base].config.vocab_size)
        return llguidance.LLMatcher(words, llguidance.grammar_from("grammar", source))


def _nucleus(logits, top_p):
    ranked, order = logits.softmax(-1).sort(descending=True)
    return logits.index_fill(
        0, order[(ranked.cumsum(0) - ranked >= top_p) & (top_p < 1)], -torch.inf
    )
