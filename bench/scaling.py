"""Prints what `actorpp plan` predicts for Llama 3 on up to 16,384 H100s. It measures nothing."""

import json
import subprocess
from dataclasses import dataclass

from runner import ACTORPP, topology


@dataclass
class Case:
    """A row of Megatron Bridge's performance summary for NeMo 25.11."""

    name: str
    gpus: int
    batch_size: int
    published_tokens_per_gpu: int
    settings: dict[str, object]


def shape(hidden: int, intermediate: int, layers: int) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    sizes["num_attention_heads"] = hidden // 128
    return {f"model.config.{key}": value for key, value in sizes.items()}


CASES = [
    Case("Llama 3 8B", 8, 128, 14451, shape(4096, 14336, 32)),
    Case("Llama 3 70B", 64, 128, 1602, shape(8192, 28672, 80)),
    Case("Llama 3.1 405B", 1024, 512, 292, shape(16384, 53248, 126)),
]


def predict(case: Case, gpus: int) -> str:
    batch_size = case.batch_size * gpus // case.gpus
    command = [str(ACTORPP), "plan", str(topology("scaling")), "-n", str(gpus), "--json"]
    for key, value in (case.settings | {"train.batch_size": batch_size}).items():
        command += ["--set", f"{key}={json.dumps(value)}"]
    answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return f"{answer['plans'][0]['input_tokens_per_second'] / gpus:,.0f}"


def main() -> None:
    print("| Model | GPUs | Megatron, published | Predicted | On 4,096 | On 16,384 |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        rates = " | ".join(predict(case, gpus) for gpus in (case.gpus, 4096, 16384))
        print(f"| {case.name} | {case.gpus:,} | {case.published_tokens_per_gpu:,} | {rates} |")


if __name__ == "__main__":
    main()
