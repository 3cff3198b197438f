"""Peer benchmark: a topology's fine-tuning job in TRL's SFTTrainer with PEFT, on two threads."""

import gc
import json
import resource
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from forks import Fork, Result, Turns, prepare_compiler, retain_freed_memory, run_in_forks
from transformers_peer import THREADS

# Of a GSM8K record in SmolLM2's chat template. An unpacked step takes as many tokens by it.
MEAN_RECORD_TOKENS = 200


@dataclass(frozen=True)
class Setting:
    packing: bool
    passes: int  # a step's batch goes through in this many parts
    compiled: bool = False
    bf16: bool = False

    def __str__(self) -> str:
        words = ["packed" if self.packing else "grouped by length"]
        words += [f"{self.passes} pass{'es' if self.passes > 1 else ''}"]
        words += ["bf16" if self.bf16 else "fp32", "compiled" if self.compiled else "eager"]
        return ", ".join(words)


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, fork: Fork) -> None:
        self.fork = fork
        self.seconds: list[float] = []
        self.tokens: list[int] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.fork.before_step(len(self.seconds))
        self.tokens.append(0)
        self.seconds.append(-time.monotonic())

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds[-1] += time.monotonic()

    def count(self, _: object, __: object, inputs: dict[str, Any]) -> None:
        """Padding is not counted."""
        mask = inputs.get("attention_mask")
        self.tokens[-1] += inputs["input_ids"].numel() if mask is None else int(mask.sum())


def read_pairs(data: Path, fields: dict[str, str]) -> Any:
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": record[fields["prompt"]]}],
                "completion": [{"role": "assistant", "content": record[fields["completion"]]}],
            }
            for record in map(json.loads, data.read_text().splitlines())
        ]
    )


def train(stated: dict[str, Any], data: Path, setting: Setting, turns: Turns, fork: Fork) -> Result:
    torch.set_num_threads(THREADS)
    retain_freed_memory()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    lora, length = stated["model"]["lora"], stated["data"]["seq_len"]
    rows = stated["train"]["batch_size"]
    if not setting.packing:
        rows = rows * length // MEAN_RECORD_TOKENS
    clock = Clock(fork)
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.bfloat16 if setting.bf16 else torch.float32},
            use_cpu=True,
            bf16=setting.bf16,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=stated["optimizer"]["lr"],
            max_length=length,
            packing=setting.packing,
            train_sampling_strategy="random" if setting.packing else "group_by_length",
            per_device_train_batch_size=max(1, rows // setting.passes),
            gradient_accumulation_steps=setting.passes,
            max_steps=turns.total_steps,
            logging_strategy="no",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(
            stated["model"]["source"],
            config,
            train_dataset=read_pairs(data, stated["data"]["fields"]),
            peft_config=peft.LoraConfig(
                r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"]
            ),
            callbacks=[clock],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        model: Any = trainer.model
        decoder = model.get_decoder()
        decoder.register_forward_pre_hook(clock.count, with_kwargs=True)
        if setting.compiled:
            for block in decoder.layers:
                block.compile(dynamic=True)
        gc.freeze()
        trainer.train()
    return {
        "tokens_per_second": [sum(clock.tokens[s]) / sum(clock.seconds[s]) for s in turns.spans()],
        "memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def run(stated: dict[str, Any], data: Path, setting: Setting, turns: Turns) -> Result:
    if setting.compiled:
        prepare_compiler()
    return run_in_forks(1, turns, partial(train, stated, data, setting, turns))
