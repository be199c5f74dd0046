"""Lets ART's `LocalBackend` and its Unsloth service run here, by replacing what needs a GPU.

Plain PEFT stands in for Unsloth's model, and `LoraVllm` with ART's routes for vLLM.
"""

import asyncio
import importlib
import ssl
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from aiohttp import web
from art.serving_capabilities import ART_SERVING_PROTOCOL_VERSION
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from rftkit.backends.art import gpus
from tests.support.fake_lora_vllm import LoraVllm


def without_sleep():
    """An `asyncio` for one of ART's modules, whose pauses only suit a GPU or a service."""
    return SimpleNamespace(**{**vars(asyncio), "sleep": lambda seconds: asyncio.sleep(0.005)})


def without_certificates(monkeypatch):
    """ART makes an HTTP client for each call, and each would spend a while reading them."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    monkeypatch.setattr("httpx._transports.default.create_ssl_context", lambda **_: context)


def pretend_gpus(monkeypatch, count):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(gpus, "find_spec", lambda package: True)


def install(monkeypatch):
    """Returns a list that gets each sampler that ART launches."""
    service = _import_service()
    pretend_gpus(monkeypatch, 2)
    monkeypatch.setitem(sys.modules, "unsloth", module_from_spec(ModuleSpec("unsloth", None)))
    for name in ("CUDA_VISIBLE_DEVICES", "IMPORT_UNSLOTH", "UNSLOTH_RETURN_HIDDEN_STATES"):
        monkeypatch.setenv(name, "")  # ART sets them, and this has them put back
    without_certificates(monkeypatch)
    monkeypatch.setattr("art.local.backend.gc", SimpleNamespace(collect=lambda: 0))
    launched = []

    async def launch(runtime, *, launch_config, **_):
        launched.append(runtime.__dict__.setdefault("sampler", Sampler(launch_config)))
        runtime.port = launch_config.port
        runtime.sampler.__enter__()
        return runtime.host, runtime.port

    async def aclose(unsloth):
        if sampler := unsloth._vllm_runtime.__dict__.pop("sampler", None):
            sampler.__exit__()

    monkeypatch.setattr(service.ManagedVllmRuntime, "start", launch)
    monkeypatch.setattr(service.UnslothService, "aclose", aclose)
    monkeypatch.setattr(service, "create_unsloth_train_context", _context)
    monkeypatch.setattr(service, "gc_and_empty_cuda_cache", lambda: None)
    monkeypatch.setattr(service, "asyncio", without_sleep())
    return launched


def _import_service():
    """It imports two classes of TRL, which only the replaced function uses."""
    if "art.unsloth.service" in sys.modules or find_spec("trl"):
        return importlib.import_module("art.unsloth.service")
    sys.modules["trl"] = trl = module_from_spec(ModuleSpec("trl", None))
    trl.GRPOTrainer = trl.GRPOConfig = object
    try:
        return importlib.import_module("art.unsloth.service")
    finally:
        del sys.modules["trl"]


def _context(*, init_args, peft_args, trainer_args):
    source = init_args["model_name"]
    if (Path(source) / "adapter_config.json").is_file():
        base = LoraConfig.from_pretrained(source).base_model_name_or_path
        base = AutoModelForCausalLM.from_pretrained(base)
        model = PeftModel.from_pretrained(base, source, is_trainable=True)
    else:
        base = AutoModelForCausalLM.from_pretrained(source)
        shape = {key: peft_args[key] for key in ("r", "lora_alpha", "target_modules")}
        torch.manual_seed(peft_args["random_state"])
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **shape))

    def hidden_states(input_ids, causal_mask=None, **supervised):
        if supervised:
            return base(input_ids, **supervised)
        mask = causal_mask[:, None].float()
        states = base.model(input_ids, attention_mask=mask, use_cache=False).last_hidden_state
        return SimpleNamespace(logits=states)

    model.forward = hidden_states
    assert trainer_args["optim"] == "adamw_torch"
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad],
        betas=(trainer_args["adam_beta1"], trainer_args["adam_beta2"]),
        weight_decay=trainer_args["weight_decay"],
    )
    trainer = SimpleNamespace(
        model=model,
        optimizer=optimizer,
        args=SimpleNamespace(**trainer_args),
        accelerator=SimpleNamespace(device="cpu", unwrap_model=lambda model, **_: model),
        save_model=model.save_pretrained,
    )
    return SimpleNamespace(
        trainer=trainer,
        peft_model=model,
        last_training_mode=None,
        offload_to_cpu=lambda: None,
        reload_to_gpu=lambda: None,
    )


class Sampler(LoraVllm):
    """As ART starts it: in vLLM's default mode of logprobs, and with its first adapter."""

    def __init__(self, launch):
        rank = launch.engine_args.get("max_lora_rank", 16)
        super().__init__(launch.base_model, "raw_logprobs", max_rank=rank)
        self.launch, self.port, self.calls = launch, launch.port, []
        self.add_adapter(launch.served_model_name, launch.lora_path)

    def routes(self):
        arts = [
            web.get("/art/capabilities", self._capabilities),
            web.post("/{call:sleep|wake_up}", self._control),
        ]
        return [*super().routes(), *arts]

    async def _capabilities(self, request):
        found = {"runtime": "art_vllm", "protocol_version": ART_SERVING_PROTOCOL_VERSION}
        return web.json_response(found)

    async def _control(self, request):
        self.calls.append(request.match_info["call"])
        return web.Response()

    async def _load(self, request):
        self.calls.append("load_lora_adapter")
        return await super()._load(request)
