"""The experimental `art-megatron` kind: ART's `MegatronBackend`, on several GPUs or machines."""

import hashlib
import logging
import math
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import art
from art.dev.sequence_lengths import max_seq_length_from_model_config
from art.distributed import specs
from art.distributed.art_runtime import ArtRuntime
from art.distributed.monarch_bootstrap import attach_controller
from art.megatron.backend import MegatronBackend
from art.megatron.lora_config import LORA_ALPHA
from art.megatron.model_support import registry
from art.megatron.runtime.local import LocalEndpointAllocator
from pydantic import ValidationError

from rftkit.backends.art import gpus
from rftkit.backends.art.on_disk import OnDiskDriver, art_folder
from rftkit.backends.art.patching import overrides
from rftkit.backends.protocol import Backend, Serving
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.chat.formats import AUTO
from rftkit.errors import UsageError

logger = logging.getLogger(__name__)

# Every packed row has this length, so a model's whole window would be a wasteful default.
_DEFAULT_WINDOW = 8192


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    gpus.require(settings, "monarch")
    logger.warning("The art-megatron backend is experimental: it has never sampled or trained.")
    if learner.lora_alpha != LORA_ALPHA:
        raise UsageError(
            f"train.lora_alpha is {learner.lora_alpha}, but ART's Megatron trainer has it fixed. "
            f"Set it to {LORA_ALPHA}. A higher alpha scales each update up, as a higher "
            "train.learning_rate would."
        )
    _require_support(model)
    window = settings.max_context or min(_DEFAULT_WINDOW, max_seq_length_from_model_config(model))
    config = gpus.model_config(settings, learner, window)
    try:
        topology = _topology(settings)
        art.init_megatron_runtime_config(topology=topology, packed_sequence_length=window)
        cluster = _cluster(model, settings, topology, run_dir) if settings.cluster else None
        return MegatronDriver(model, settings, learner, run_dir, config, cluster)
    except ValidationError as error:
        problems = "; ".join(
            " ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")])
            for each in error.errors()
        )
        raise UsageError(f"ART refuses backend.topology or backend.cluster: {problems}.") from None
    except ValueError as error:
        raise UsageError(f"ART refuses the [backend] table: {error}.") from None


@overrides("_stream_prepared_training")
class AccumulatingMegatron(MegatronBackend):
    """Accumulates gradients over all of a batch's packed rows, where ART steps for each round."""

    async def _stream_prepared_training(
        self,
        model: Any,
        service: Any,
        batch: Any,
        config: Any,
        service_dev_config: Any,
        grad_accumulation_sequences: int,
        verbose: bool,
    ) -> AsyncIterator[dict[str, float]]:
        # Unconfigured, it is the number of data-parallel ranks, which the total must divide by.
        ranks = grad_accumulation_sequences
        rows = math.ceil(batch.num_sequences / ranks) * ranks
        config = config.model_copy(update={"grad_accumulation_sequences": rows})
        async for metrics in super()._stream_prepared_training(
            model, service, batch, config, service_dev_config, rows, verbose
        ):
            yield metrics


class MegatronDriver(OnDiskDriver):
    """Resumes from ART's folder, which alone holds the optimiser's state."""

    _backend: Any

    def __init__(
        self,
        model: str,
        settings: BackendSettings,
        learner: LearnerSettings,
        run_dir: Path,
        config: Any,
        cluster: specs.RuntimeTopology | None,
    ) -> None:
        # It connects in `start`, once there is a mesh of hosts to give it.
        unconnected: Any = None
        self._cluster = cluster
        self._runtime = ArtRuntime(unconnected, cluster) if cluster else None
        backend = AccumulatingMegatron(
            path=str(art_folder(run_dir)),
            # Replay needs each token's experts, which our recorded turns do not hold.
            enable_expert_replay=False,
            runtime=self._runtime,
        )
        super().__init__(backend, model, settings, learner, run_dir, config)
        # ART goes on from its last saved optimiser, by default up to four steps back.
        self._keywords["optimizer_save_interval"] = 1
        self.always_kept = {0}

    async def start(self, chat_format: str = AUTO) -> Serving:
        if any(self._checkpoints.steps()) and not self._art_checkpoint(0).is_dir():
            raise UsageError(
                f"The run cannot go on without Megatron's own state in {self._folder}, which the "
                "mirror does not hold. Restore that folder, or start a new run with this one's "
                "`latest` as train.init_adapter."
            )
        if self._cluster and self._runtime:
            cluster = self._cluster.cluster
            self._runtime.host_mesh = await attach_controller(
                [host.worker_address for host in cluster.hosts],
                startup_timeout_s=cluster.startup_timeout_s,
            )
            await self._runtime._start()
        return await super().start(chat_format)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            if self._runtime:
                await self._runtime.close()

    async def _wait_until_saved(self) -> None:
        await self._backend.finalize_training_session(self._model)


def _require_support(model: str) -> None:
    try:
        registry.get_model_support_spec(model)
    except registry.UnsupportedModelArchitectureError as error:
        supported = str(error).rpartition("Supported models: ")[2]
        raise UsageError(
            f'ART\'s Megatron trainer does not support {model}. Use kind = "art-local", or one of '
            f"these models: {supported}"
        ) from None


def _topology(settings: BackendSettings) -> art.MegatronTopologyConfig:
    known = art.MegatronTopologyConfig.model_fields
    for key in sorted(settings.topology.keys() - known):  # ART would drop it silently
        raise UsageError(f"backend.topology.{key} is not a setting. It takes {', '.join(known)}.")
    # ART's defaults for these count every visible GPU, the sampler's included.
    return art.MegatronTopologyConfig.model_validate({"cp": 1, "ep": 1, **settings.topology})


def _cluster(
    model: str, settings: BackendSettings, topology: art.MegatronTopologyConfig, run_dir: Path
) -> specs.RuntimeTopology:
    """The placement on several machines: every host trains, and this one also samples."""
    if "artifact_root" in settings.cluster:
        raise UsageError("backend.cluster.artifact_root is always in the run folder. Remove it.")
    root = str(art_folder(run_dir))
    cluster = specs.ClusterSpec.model_validate({**settings.cluster, "artifact_root": root})
    ranks = [
        specs.GpuPlacement(host_id=host.host_id, gpu_id=gpu)
        for host in cluster.hosts
        for gpu in settings.trainer_gpus or host.gpu_ids
    ]
    here = next(host for host in cluster.hosts if host.host_id == cluster.controller_host_id)
    engine = settings.engine_args
    parallel = specs.VllmParallelSpec(
        tp=engine.get("tensor_parallel_size", len(settings.inference_gpus or [0])),
        pp=engine.get("pipeline_parallel_size", 1),
        dp=engine.get("data_parallel_size", 1),
        enable_expert_parallel=engine.get("enable_expert_parallel", False),
    )
    sampling = tuple(settings.inference_gpus or here.gpu_ids[: parallel.world_size])
    address = urlsplit(here.worker_address).hostname or ""
    api, rendezvous = LocalEndpointAllocator().reserve()
    service = specs.ModelServiceSpec(
        name="policy",
        members=(
            specs.ModelServiceMemberSpec(
                member_id=here.host_id, host_id=here.host_id, node_rank=0, gpu_ids=sampling
            ),
        ),
        leader_endpoint=specs.EndpointSpec(host=address, port=api),
        rendezvous=specs.EndpointSpec(host=address, port=rendezvous),
        base_model=model,
        runtime_fingerprint=hashlib.sha256(f"{model} {parallel}".encode()).hexdigest(),
        parallel=parallel,
        temporal_gpu_sharing=not settings.inference_gpus,
    )
    return specs.RuntimeTopology(
        cluster=cluster,
        rollout_host_ids=(),
        trainer=specs.TrainerMeshSpec(ranks=tuple(ranks), topology=topology),
        model_services=(service,),
    )
