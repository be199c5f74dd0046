"""TRL's side of `learning.py trl`, which runs it as a program: TASKS RATE SEED FOLDER.

After each step it saves the adapter, prints the processor time so far, and waits for a line.
"""

import json
import re
import sys
import time
from pathlib import Path

import torch
import trainer_work as shared
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

# The batch and temperature with which plain GRPO did best on this task.
GROUPS, GROUP_SIZE, TEMPERATURE = 10, 4, 0.7
CALL = re.compile(r'"expression": "\s*(\d{1,9})\s*([-+*/])\s*([1-9]\d{0,8})\s*"')


def grade(completion, answer):
    """The demo's reward, as if the model then always stated the result rightly."""
    call = CALL.search(completion)
    if not call:
        return 0.0
    left, right = int(call[1]), int(call[3])
    results = {"+": left + right, "-": left - right, "*": left * right, "/": left / right}
    return 1.0 if f"{results[call[2]]:.10g}" == answer else 0.2


def reward(completions, answer, **columns):
    return list(map(grade, completions, answer))


class Pause(TrainerCallback):
    def on_step_end(self, arguments, state, control, model, **options):
        model.save_pretrained(Path(arguments.output_dir, str(state.global_step)))
        print(f"seconds {time.process_time()}", flush=True)
        control.should_training_stop = not sys.stdin.readline()


def main(tasks, rate, seed, folder):
    config = GRPOConfig(
        output_dir=folder,
        seed=seed,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        beta=0.0,
        temperature=TEMPERATURE,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=GROUPS,
        max_completion_length=48,
        learning_rate=rate,
        lr_scheduler_type="constant",
        max_steps=100,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=shared.MODEL,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(json.loads(tasks.read_text())),
        peft_config=LoraConfig(
            r=shared.LORA_RANK,
            lora_alpha=shared.LORA_ALPHA,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        ),
        callbacks=[Pause()],
    ).train()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
