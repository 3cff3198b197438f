"""The workload of gpu.py in plain PyTorch: autocast, fp32 master weights, fused AdamW."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

WARM_UP_STEPS = 4  # ours include the capture of CUDA graphs


@dataclass
class Workload:
    config: dict[str, Any]
    device: str
    seq_len: int
    batch_size: int
    chunks: int
    steps: int


def step_seconds(work: Workload, compiled: bool) -> float:
    with torch.device(work.device):
        config = LlamaConfig.from_dict(work.config)
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", dtype=torch.float32
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0, fused=True)

    def score(hidden: Any, targets: Any) -> Any:
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    if compiled:
        # Block by block, so that one compilation serves them all.
        for block in model.model.layers:
            block.compile(dynamic=False)
    loss_of = torch.compile(score, dynamic=False) if compiled else score

    seconds = []
    for _ in range(work.steps):
        began = time.monotonic()
        shape = (work.batch_size, work.seq_len + 1)
        for tokens in torch.randint(config.vocab_size, shape, device=work.device).chunk(
            work.chunks
        ):
            with torch.autocast(work.device, torch.bfloat16):
                hidden = model.model(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state
                loss = loss_of(hidden, tokens[:, 1:]) / work.chunks
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # the one wait of a step
        seconds.append(time.monotonic() - began)
    return statistics.median(seconds[WARM_UP_STEPS:])
