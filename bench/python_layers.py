"""The same Python layers under actorpp and under eager torch.distributed.pipelining, on small.

It prints Markdown. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

import actorpp
import torch_pipeline
from forks import Turns
from runner import BENCH, MPIRUN, read_topology

MODEL = BENCH / "models/small"
WORKLOAD = read_topology("small")
SAMPLES, LENGTH = WORKLOAD["train"]["batch_size"], WORKLOAD["data"]["seq_len"]
WARMUP = 2
# The schedule, the blocks of each piece, and the samples of a microbatch.
PEERS = [
    *(("1f1b", "5,3", size) for size in (1, 2, 4)),
    ("1f1b", "4,4", 1),
    *(("interleaved", "3,2,2,1", size) for size in (1, 2)),
    *(("zbv", "2,2,3,1", size) for size in (1, 2)),
]
# Each with its fastest number of chunks.
LAYOUTS: dict[str, dict[str, Any]] = {
    "2 stages": {"pipeline": {"stages": 2, "chunks": 4, "schedule": "auto"}},
    "2 replicas": {"pipeline": {"stages": 1, "chunks": 1}, "parallel": {"zero": 1}},
}
OURS = [(kind, layout) for kind in ("Model", "backend") for layout in LAYOUTS]


def own_model() -> actorpp.Model:
    """The modules of torch_pipeline.Stage, called in the same way."""
    config = transformers.AutoConfig.from_pretrained(MODEL, attn_implementation="sdpa")
    rope = llama.LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(LENGTH)[None])

    def run_block(block: nn.Module, values: dict[str, Tensor]) -> None:
        values["x"] = block(values["x"], position_embeddings=rope)

    def head() -> nn.Module:
        norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        return nn.Sequential(norm, nn.Linear(config.hidden_size, config.vocab_size, bias=False))

    def loss(values: dict[str, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(values["x"].flatten(0, 1), values["y"].flatten())

    blocks = {
        f"block{index}": actorpp.Layer(partial(llama.LlamaDecoderLayer, config, index), run_block)
        for index in range(config.num_hidden_layers)
    }
    embedding = partial(nn.Embedding, config.vocab_size, config.hidden_size)
    return actorpp.Model({"embedding": embedding, **blocks, "head": head}, loss)


def serve_turns(kind: str, layout: str, steps: int) -> None:
    """On each rank. It takes a turn for each line of input, and answers with its median step."""
    from mpi4py import MPI

    actorpp.use_pooled_allocator()
    tables = {name: WORKLOAD[name] for name in ("train", "optimizer", "supervisor")}
    tables |= LAYOUTS[layout]
    tables["pipeline"] = tables["pipeline"] | {"device": "cpu"}
    if kind == "backend":
        source = {"source": MODEL, "init": "random", "backend": "transformers"}
        runtime = actorpp.Runtime(tables | {"model": source, "data": WORKLOAD["data"]})
    else:
        vocabulary = transformers.AutoConfig.from_pretrained(MODEL).vocab_size
        draws = torch.Generator().manual_seed(0)
        tokens = torch.randint(vocabulary, (64 * SAMPLES, LENGTH + 1), generator=draws)
        runtime = actorpp.Runtime(tables, own_model(), {"x": tokens[:, :-1], "y": tokens[:, 1:]})

    def timed_step() -> float:
        start = time.monotonic()
        runtime.step()
        return time.monotonic() - start

    seconds = [timed_step() for _ in range(WARMUP)]
    while True:
        goes_on = bytearray(1)
        if runtime.rank() == 0:
            print(statistics.median(seconds), flush=True)
            goes_on[0] = bool(sys.stdin.readline())
        request = MPI.COMM_WORLD.Ibcast(goes_on)
        while not request.Test():  # MPI's own wait would spin through the peer's turn
            time.sleep(0.02)
        if not goes_on[0]:
            return
        seconds = [timed_step() for _ in range(steps)]


class Ours:
    def __init__(self, kind: str, layout: str, steps: int) -> None:
        command = [MPIRUN, "-n", "2", sys.executable, __file__, f"--steps={steps}"]
        command += ["--serve", json.dumps([kind, layout])]
        self._job = subprocess.Popen(command, stdin=-1, stdout=subprocess.PIPE, text=True)
        self.seconds: list[float] = []
        self._answer()

    def _answer(self) -> float:
        assert self._job.stdout
        return float(self._job.stdout.readline())

    def take_turn(self) -> None:
        assert self._job.stdin
        print(file=self._job.stdin, flush=True)
        self.seconds.append(self._answer())

    def close(self) -> None:
        self._job.communicate()


def run_peer(setting: tuple[str, str, int], turns: Turns) -> list[float]:
    schedule, split, size = setting
    arguments = [f"--model={MODEL}", "--pp=2", f"--seq-len={LENGTH}", f"--schedule={schedule}"]
    arguments += [f"--layers-per-stage={split}", f"--microbatch-size={size}"]
    return list(
        torch_pipeline.run([*arguments, f"--microbatches={SAMPLES // size}"], turns)["turns_s"]
    )


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="of a turn")
    parser.add_argument("--repeats", type=int, default=5, help="turns of each side")
    parser.add_argument("--quick", action="store_true", help="no search for the peer's setting")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve_turns(args.serve[0], args.serve[1], args.steps)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    tried = {each: run_peer(each, Turns(1, 3))[0] for each in ([] if args.quick else PEERS)}
    fastest = min(tried, key=tried.__getitem__, default=PEERS[0])
    ours = {each: Ours(*each, args.steps) for each in OURS}

    def our_turns() -> None:
        for each in ours.values():
            each.take_turn()

    peer = run_peer(fastest, Turns(WARMUP, args.steps, args.repeats, our_turns))
    print("| Trainer | Layout | Step | Tokens/s over pipelining's |\n|---|---|---|---|")
    print("| pipelining | 2 stages, {} {}, microbatches of {} |".format(*fastest), end="")
    print(f" {spread(peer)} | |")
    for (kind, layout), each in ours.items():
        each.close()
        name = "`actorpp.Model`" if kind == "Model" else '`model.backend = "transformers"`'
        ratio = statistics.median(peer) / statistics.median(each.seconds)
        print(f"| {name} | {layout} | {spread(each.seconds)} | {ratio:.2f}x |")
    print(
        "\nThe search:", "; ".join("{} {} of {}: {:.3f} s".format(*k, s) for k, s in tried.items())
    )
    return None


if __name__ == "__main__":
    main()
