"""What `art-megatron` gives ART, checked by ART's own types. No trainer can run here."""

import inspect
import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

import art
import pytest
from art.dev.validate import validate_dedicated_config
from art.distributed.specs import RuntimeTopology
from art.megatron import backend as arts
from art.megatron import distributed_service, runtime_config
from art.megatron.runtime.specs import CurrentTrainConfig, ExperimentalTrainConfig

from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings
from rftkit.backends.art import megatron
from rftkit.errors import UsageError
from tests.support.tiny_models import save_model
from tests.support.unsloth_on_cpu import pretend_gpus

MODEL = "Qwen/Qwen3-0.6B"
CLUSTER = {
    "controller_host_id": "a",
    "nccl_transport": {"net_name": "IB"},
    "hosts": [
        {
            "host_id": name,
            "node_rank": rank,
            "worker_address": f"tcp://{name}.invalid:22222",
            "cpu_slots": 8,
            "gpu_ids": [0, 1, 2, 3],
        }
        for rank, name in enumerate("ab")
    ],
}


@pytest.fixture
def create(tmp_path, monkeypatch):
    pretend_gpus(monkeypatch, 4)

    def create(model=MODEL, learner=(), **table):
        monkeypatch.setattr(runtime_config, "_MEGATRON_RUNTIME_CONFIG", None)
        settings = BackendSettings(kind="art-megatron", max_context=4096, **table)
        learner = LearnerSettings(**{"lora_alpha": 32, **dict(learner)})
        return megatron.create(model, settings, learner, tmp_path)

    return create


def placement(driver):
    topology = driver._backend._model_runtime_topology(driver._model)
    [service] = topology.model_services
    trainer = [(rank.host_id, rank.gpu_id) for rank in topology.trainer.ranks]
    return topology, trainer, [(each.host_id, each.gpu_id) for each in service.gpu_placements]


def test_the_topology_reaches_art(create):
    driver = create(topology={"tp": 2}, trainer_gpus=[0, 1], inference_gpus=[2, 3])
    topology, trainer, sampler = placement(driver)
    assert topology.trainer.topology == art.MegatronTopologyConfig(tp=2, cp=1, ep=1)
    assert [gpu for _, gpu in trainer + sampler] == [0, 1, 2, 3]
    assert art.get_megatron_runtime_config().packed_sequence_length == 4096
    for each, overlaps in ((driver, True), (create(), False)):
        assert each.capabilities.serves_while_training is overlaps
        assert each._backend._supports_concurrent_training_and_inference(each._model) is overlaps

    config = driver._model._internal_config
    validate_dedicated_config(config)
    for values, kind in (
        (config, art.dev.InternalModelConfig),
        (config["engine_args"], art.dev.EngineArgs),
        (config["init_args"], art.dev.InitArgs),
        (driver._model.lora_config, art.LoRAConfig),
    ):
        assert values.keys() <= kind.__annotations__.keys()


def test_a_cluster_trains_on_every_host_and_samples_on_the_controllers(create, tmp_path):
    driver = create(cluster=CLUSTER, topology={"pp": 2}, trainer_gpus=[0, 1], inference_gpus=[2])
    topology, trainer, sampler = placement(driver)
    assert RuntimeTopology.model_validate_json(topology.model_dump_json()) == topology
    assert trainer == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    assert sampler == [("a", 2)]
    assert topology.cluster.artifact_root == str(tmp_path / "art")
    assert len(placement(create(cluster=CLUSTER))[1]) == 8


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"learner": {"lora_alpha": 16}}, r"train\.lora_alpha.*Set it to 32"),
        ({"model": "nobody/nothing"}, f"does not support nobody/nothing.*{MODEL}"),
        ({"topology": {"tensor": 2}}, r"topology\.tensor is not a setting.*tp"),
        ({"topology": {"tp": 3}}, r"divisible by TP \* CP \* PP"),
        ({"topology": {"pp": 0}}, "pp .*greater than or equal to 1"),
        ({"cluster": {**CLUSTER, "nccl_transport": None}}, "require nccl_transport"),
        ({"cluster": {**CLUSTER, "nodes": 2}}, "nodes Extra inputs"),
    ],
)
def test_what_art_cannot_honour_is_refused(create, arguments, said):
    with pytest.raises(UsageError, match=said):
        create(**arguments)


class Service:
    """Takes the place of the Monarch trainer, whose job types check what it is sent."""

    def __init__(self, folder):
        self.folder, self.step, self.jobs = folder, 0, []

    async def start_openai_server(self, config):
        self._save()
        return "127.0.0.1", 9

    async def prepare_for_packing(self):
        return self.step

    async def resolve_global_grad_accumulation_sequences(self, config):
        return config.grad_accumulation_sequences or 4

    async def train_packed(self, batch, config, experimental_config):
        fields = ExperimentalTrainConfig.model_fields
        known = {k: v for k, v in experimental_config.items() if k in fields and v is not None}
        self.jobs.append(
            (CurrentTrainConfig(**config.model_dump()), ExperimentalTrainConfig(**known))
        )
        self.step += 1
        yield {"loss/train": 0.5, "loss/importance_ratio_mean": 1.0}

    async def finalize_publication_metrics(self, step):
        self._save()  # only now, as the real one writes in the background
        return {}

    async def wait_for_serving(self, step):
        pass

    @asynccontextmanager
    async def checkpoint_retention_lease(self):
        yield ()

    def checkpoint_materialization(self, step):
        pass

    def drain_publication_metrics(self):
        return {}

    def prefetch_trainer(self):
        pass

    def _save(self):
        (folder := self.folder / f"checkpoints/{self.step:04d}").mkdir(parents=True)
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.safetensors").write_text(str(self.step))


async def test_a_batch_is_one_step_with_the_runs_loss_and_becomes_a_checkpoint(
    create, tmp_path, monkeypatch
):
    loss = {"loss": "ppo", "ratio": "sequence", "clip_low": 0.1, "clip_high": 0.3, "kl_penalty": 2}
    save_model(tmp_path / "models" / MODEL)  # for its chat template
    monkeypatch.chdir(tmp_path / "models")
    driver = create(learner=loss)
    backend, service = driver._backend, Service(driver._folder)
    for name, method in vars(Service).items():
        if not name.startswith("_"):
            real = getattr(distributed_service.DistributedMegatronService, name)
            assert [*inspect.signature(method).parameters] == [*inspect.signature(real).parameters]

    async def five_rows(*_, **__):
        payload = arts._DistributedBatchPayload(
            packed=0, selections=(), generation_id="g", runtime=0
        )
        sizes = dict.fromkeys(arts._PackedTrainingBatch.model_fields, 5)
        return SimpleNamespace(**{**sizes, "payload": payload})

    async def release(batch):
        pass

    backend._services[backend._model_storage_key(driver._model)] = service
    monkeypatch.setattr(backend, "_prepare_training_batch", five_rows)
    monkeypatch.setattr(backend, "_release_training_batch", release)
    await driver.start()
    for _ in range(2):
        update = await driver.train([], 0.003)
    await driver.prune({2})
    await driver.close()

    config, options = service.jobs[0]
    assert (config.grad_accumulation_sequences, config.optimizer_save_interval) == (8, 1)
    assert (config.learning_rate, config.kl_penalty_coef) == (0.003, 2)
    assert (options.ppo, options.importance_sampling_level) == (True, "sequence")
    assert (options.epsilon, options.epsilon_high) == (0.1, 0.3)
    assert options.kl_ref_adapter_path == str(driver._art_checkpoint(0))
    assert (update.metrics["loss"], update.metrics["importance_ratio"]) == (0.5, 1)
    assert sorted(path.name for path in driver._folder.glob("checkpoints/*")) == ["0000", "0002"]
    assert Checkpoints(tmp_path).steps() == [2]
    assert (Checkpoints(tmp_path).open(2) / "adapter_model.safetensors").read_text() == "2"

    shutil.rmtree(tmp_path / "art")
    with pytest.raises(UsageError, match=r"Megatron's own state.*train\.init_adapter"):
        await create().start()
