"""TRL's side of trainer.py, run in TRL's own environment: WORK STEPS FOLDER."""

import json
import sys
import time
from pathlib import Path

import trainer_work as shared
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.steps, self.tokens = [], 0

    def on_step_begin(self, *arguments, **options):
        self.started, self.tokens = time.perf_counter(), 0

    def on_step_end(self, *arguments, **options):
        seconds = time.perf_counter() - self.started
        self.steps.append({"seconds": seconds, "trained_tokens": self.tokens})


def main(work, steps, folder):
    stopwatch = Stopwatch()

    def reward(completions, completion_ids, **columns):
        stopwatch.tokens += sum(map(len, completion_ids))
        return [shared.reward(completion[0]["content"]) for completion in completions]

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        beta=0.0,
        temperature=1.0,
        num_generations=shared.GROUP_SIZE,
        per_device_train_batch_size=shared.GROUP_SIZE,
        gradient_accumulation_steps=work.groups,
        max_completion_length=work.max_tokens,
        learning_rate=shared.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=steps,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        model=shared.MODEL,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": work.prompts(steps)}),
        peft_config=LoraConfig(
            r=shared.LORA_RANK, lora_alpha=shared.LORA_ALPHA, target_modules="all-linear"
        ),
        callbacks=[stopwatch],
    ).train()
    (folder / "steps.json").write_text(json.dumps(stopwatch.steps))


if __name__ == "__main__":
    main(shared.WORK[sys.argv[1]], int(sys.argv[2]), Path(sys.argv[3]))
