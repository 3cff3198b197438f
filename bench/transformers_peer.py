"""Peer benchmark: a workload in transformers or PEFT, in one process on two threads."""

import gc
import resource
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from forks import Fork, Result, Turns, prepare_compiler, retain_freed_memory, run_in_forks
from runner import read_topology, topology

THREADS = 2

Compiled = Literal["model", "blocks"] | None


def compile_model(model: Any, whole: bool) -> None:
    if whole:
        model.compile(dynamic=False)
        return
    # Block by block, so that one compilation serves them all.
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def make_model(
    folder: Path, lora: dict[str, Any] | None, compiled: Compiled, experts: str | None
) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    pairs = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32, experts_implementation=experts)
    if compiled:
        compile_model(model, whole=compiled == "model")
    if lora:
        import peft  # only here, so that it is not in the other peers' memory

        adapters = peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"]
        )
        model = peft.get_peft_model(model, adapters)
    return model.train()


def train(
    workload: str, passes: int, compiled: Compiled, experts: str | None, turns: Turns, fork: Fork
) -> Result:
    torch.set_num_threads(THREADS)
    retain_freed_memory()
    transformers.logging.set_verbosity_error()
    stated = read_topology(workload)
    folder = topology(workload).parent / stated["model"]["source"]
    model = make_model(folder, stated["model"].get("lora"), compiled, experts)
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


def run(
    workload: str, passes: int, compiled: Compiled, experts: str | None, turns: Turns
) -> Result:
    """The batch goes through in `passes` parts, whose gradients add up."""
    if compiled:
        prepare_compiler()
    return run_in_forks(1, turns, partial(train, workload, passes, compiled, experts, turns))
