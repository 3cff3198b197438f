"""Peer benchmark: a workload in plain transformers or PEFT, in one process on two threads."""

import gc
import resource
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from forks import Fork, Result, Turns, retain_freed_memory, run_in_forks
from runner import read_topology, topology

THREADS = 2


def make_model(folder: Path, lora: dict[str, Any] | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    pairs = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32)
    if lora:
        import peft  # only here, so that it is not in the other peers' memory

        adapters = peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"]
        )
        model = peft.get_peft_model(model, adapters)
    return model.train()


def train(workload: str, passes: int, turns: Turns, fork: Fork) -> Result:
    torch.set_num_threads(THREADS)
    retain_freed_memory()
    transformers.logging.set_verbosity_error()
    stated = read_topology(workload)
    folder = topology(workload).parent / stated["model"]["source"]
    model = make_model(folder, stated["model"].get("lora"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, fused=True)
    shape = (turns.total_steps, stated["train"]["batch_size"], stated["data"]["seq_len"])
    gc.freeze()

    seconds = []
    for step, batch in enumerate(torch.randint(model.config.vocab_size, shape)):
        fork.before_step(step)
        began = time.monotonic()
        for tokens in batch.chunk(passes):
            (model(input_ids=tokens, labels=tokens).loss / passes).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.monotonic() - began)
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"turns_s": turns.medians(seconds), "rss_sum_mib": rss}


def run(workload: str, passes: int, turns: Turns) -> Result:
    """The batch goes through in `passes` parts, whose gradients add up."""
    return run_in_forks(1, turns, partial(train, workload, passes, turns))
