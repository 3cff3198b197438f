"""QLoRA, rsLoRA, DoRA, whole modules beside adapters, and what their checkpoints hold."""

import json
import shutil

import pytest
from safetensors import safe_open

from layouts import layout, on_ranks
from program import ROOT, TINY, Run

LORA = {"model.lora.rank": 3, "model.lora.alpha": 5, "model.lora.targets": ["all-linear"]}
NF4 = LORA | {"model.quantize": "nf4"}
DORA = LORA | {"model.lora.dora": True}
WIDE = TINY | {"model.config.hidden_size": 256, "model.config.intermediate_size": 1024}
WIDE |= {"model.lora.rank": 1, "model.lora.targets": ["q_proj"], "train.precision": "bf16"}
WIDE |= {"train.steps": 1, "checkpoint.every": 0, "output.export": False}
LAYOUTS = [
    on_ranks(2, stages=2, schedule="zbv", chunks=2, recompute=True),
    on_ranks(None, tensor=3, sequence_mode="ring"),
    on_ranks(2, replicas=3, tensor=2, zero=3, offload={"optimizer": 0.4, "parameters": 0.7}),
]


def saved_names(checkpoint):
    names = set()
    for part in checkpoint.glob("part-*.safetensors"):
        with safe_open(part, "pt") as file:
            names |= set(file.keys())
    return names


@pytest.mark.parametrize(("where", "ranks"), LAYOUTS)
@pytest.mark.parametrize(
    "kind", [NF4, DORA | {"model.lora.rslora": True}, NF4 | DORA], ids=["nf4", "dora", "both"]
)
def test_every_layout_trains_as_peft(oracle, workspace, kind, where, ranks):
    oracle.check(workspace, "qwen2", kind | where, ranks=ranks)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3-moe", NF4 | layout(1, 2, expert=2, tensor=2, zero=1)),
        ("gpt-oss", NF4 | layout(1, 2, expert=2, zero=3)),
        ("deepseek", NF4 | layout(2, tensor=2)),
        ("t5-flan", NF4 | DORA | layout(2, tensor=2)),
        ("gpt2", DORA | layout(1, 2, tensor=2, zero=2)),
        ("qwen3.5", DORA | layout(1, tensor=2, sequence_mode="split_gather")),
    ],
)
def test_other_families(oracle, workspace, model, settings):
    oracle.check(workspace, model, settings)


@pytest.mark.parametrize(
    ("model", "modules"),
    [
        ("qwen2", ["norm", "input_layernorm"]),
        ("llama-biases", ["embed_tokens", "mlp"]),
        ("llama-tied", ["lm_head"]),
        ("t5", ["lm_head"]),
    ],
)
def test_whole_modules_beside_the_adapters(oracle, workspace, model, modules):
    settings = LORA | {"model.lora.modules_to_save": modules, "checkpoint.every": 3}
    run = oracle.check(workspace, model, settings | layout(2, 2, tensor=2, zero=3), ranks=2)
    assert_merges(oracle, workspace, model, run)


def assert_merges(oracle, workspace, model, run):
    workspace.actorpp("export", run.dir, "merged", "--merge-lora")
    samples = oracle.samples(model)
    merged = oracle.evaluate(oracle.load(model, workspace.folder / "merged"), samples)
    assert merged == pytest.approx(oracle.evaluate(oracle.load(model, run.model), samples), 1e-5)


@pytest.mark.parametrize(
    ("model", "kind"), [("qwen2", NF4 | DORA), ("gpt2", DORA), ("mixtral", NF4)]
)
def test_merging_keeps_the_loss(oracle, workspace, model, kind):
    settings = oracle.settings(workspace, model, kind | {"checkpoint.every": 3})
    assert_merges(oracle, workspace, model, workspace.train(settings))


def test_peft_on_bitsandbytes_gives_the_runs_loss(oracle, workspace):
    import peft
    import torch
    import transformers

    settings = oracle.settings(workspace, "llama-fp8", NF4 | {"data.eval": "train.jsonl"})
    run = workspace.train(settings)
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        oracle.folder("llama-fp8"), quantization_config=four_bits, dtype=torch.float32
    )
    # Outside training, bitsandbytes multiplies in bf16 on some CPUs.
    adapted = peft.PeftModel.from_pretrained(base, run.model).train()
    loss = oracle.evaluate(adapted, oracle.samples("llama-fp8"))["loss"]
    assert loss == pytest.approx(run.events("eval")[0]["loss"], rel=1e-5)
    shutil.copytree(run.model, workspace.folder / "adapter")
    same = ["--set", "data.eval=train.jsonl", "--json"]
    assert workspace.actorpp("eval", "adapter", *same).json()["loss"] == pytest.approx(loss, 1e-5)


def test_dora_with_dropout_is_the_same_on_every_layout(oracle, workspace):
    settings = oracle.settings(workspace, "qwen2", DORA | {"model.lora.dropout": 0.3})
    whole = workspace.train(settings | layout(1), name="whole")
    split = workspace.train(settings | layout(2, 2, tensor=2, sequence_mode="split_gather"))
    assert split.losses == pytest.approx(whole.losses, rel=1e-5)
    # An adapter that starts as nothing changes nothing, whatever is dropped.
    kept = workspace.train(settings | {"model.lora.dropout": 0}, name="kept")
    assert whole.losses[0] == pytest.approx(kept.losses[0], rel=1e-6)
    assert whole.losses[2] != pytest.approx(kept.losses[2], rel=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_on_the_emulated_gpu(oracle, workspace, precision):
    settings = (
        NF4 | DORA | layout(1, 2, tensor=2, zero=3) | {"model.lora.modules_to_save": ["norm"]}
    )
    if precision == "fp32":
        workspace.use_gpus(4)
        oracle.check(workspace, "llama-fp8", settings)
        return
    settings = oracle.settings(workspace, "llama-fp8", settings | {"train.precision": precision})
    on_cpu = workspace.train(settings, name="cpu")
    workspace.use_gpus(4)
    assert workspace.train(settings).losses == pytest.approx(on_cpu.losses, rel=0.01)


@pytest.mark.parametrize(
    ("quantize", "where", "most"),
    [("none", layout(1), 2.01), ("nf4", layout(1), 0.63), ("nf4", layout(1, tensor=2), 0.65)],
)
def test_bytes_of_a_frozen_parameter(workspace, quantize, where, most):
    run = workspace.train(WIDE | where | {"model.quantize": quantize})
    shown = workspace.actorpp("check", run.topology, "--json").json()
    held = sum(sum(worker.values()) for worker in run.events("end")[0]["held_bytes"])
    assert most - 0.05 < held / shown["parameters"] < most


def test_llama_70b_in_nf4_steps_on_two_gpus(workspace):
    workspace.emulate(2, "--no-values")
    topology = ROOT / "examples/qlora-70b.toml"
    short = ["--set", "train.steps=1", "--set", "train.batch_size=2", "--set", "pipeline.chunks=2"]
    workspace.actorpp("run", topology, *short, "--set", "output.dir=run", ranks=2)
    peak = max(each["peak_bytes"] for each in workspace.take_counts())
    workers = workspace.actorpp("check", topology, *short, "-n", 2, "--json").json()["workers"]
    assert peak == pytest.approx(max(worker["memory_bytes"] for worker in workers), rel=0.02)
    assert peak < 24e9


@pytest.mark.parametrize(
    "kind", [LORA | {"train.precision": "bf16"}, NF4 | DORA], ids=["bf16", "nf4"]
)
def test_a_checkpoint_refers_to_its_base(oracle, workspace, kind):
    shutil.copytree(oracle.folder("qwen2"), base := workspace.folder / "base")
    settings = kind | layout(2, 2, zero=3) | {"model.source": base, "checkpoint.every": 1}
    settings = oracle.settings(workspace, "qwen2", settings | {"optimizer.name": "adamw"})
    whole = workspace.train(settings, name="whole")
    run = workspace.train(settings | {"train.steps": 2})
    assert all(".lora_" in name for name in saved_names(run.dir / "checkpoints/step-2"))

    base.rename(workspace.folder / "away")
    assert "holds only adapters" in workspace.train(settings, status=2).outcome.stderr
    workspace.actorpp("export", run.dir / "checkpoints/step-2", "adapter")
    shutil.copytree(oracle.folder("qwen2"), base)
    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    assert "has changed since" in workspace.train(settings, status=2).outcome.stderr

    shutil.rmtree(base)
    (workspace.folder / "away").rename(base)
    assert workspace.train(settings).losses == whole.losses
    file = "adapter_model.safetensors"
    assert (run.model / file).read_bytes() == (whole.model / file).read_bytes()


def test_a_released_checkpoint_with_its_base_goes_on_without_the_source(workspace):
    """The checkpoint is of format version 2, and losses.json has the unbroken run's losses."""
    fixture = ROOT / "tests/store/fixtures/lora-with-base"
    shutil.copytree(fixture, workspace.folder, dirs_exist_ok=True)
    run = Run(workspace.folder / "tiny.toml", workspace.folder / "out")
    for steps in (3, 5):
        workspace.actorpp("run", run.topology, "--set", f"train.steps={steps}")
    expected = json.loads((workspace.folder / "losses.json").read_text())
    assert run.losses == pytest.approx(expected[2:], rel=1e-5)
    workspace.actorpp("export", "out", "merged", "--merge-lora")


@pytest.mark.parametrize("model", ["llama-biases", "llama-tied"])
def test_a_peft_adapter_may_have_a_copy_of_the_head(oracle, workspace, model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    theirs = peft.get_peft_model(oracle.load(model), config)
    theirs.save_pretrained(workspace.folder / "theirs")
    settings = oracle.settings(workspace, model, {"model.lora.source": "theirs"})
    first = oracle.evaluate(theirs, oracle.samples(model)[:8])
    run = workspace.train(settings)
    assert run.losses[0] == pytest.approx(first["loss"], rel=1e-5)
    workspace.actorpp("check", run.topology)
    theirs.get_output_embeddings().base_layer.weight.data[3] += 1
    theirs.save_pretrained(workspace.folder / "theirs")
    assert "is not the base's" in workspace.train(settings, name="other", status=2).outcome.stderr
    assert "is not the base's" in workspace.actorpp("check", run.topology, status=2).stderr


def test_starting_from_a_peft_adapter(oracle, workspace):
    import peft
    import torch

    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["k_proj", "down_proj"],
        use_rslora=True,
        use_dora=True,
        modules_to_save=["lm_head"],
    )
    torch.manual_seed(0)
    theirs = peft.get_peft_model(oracle.load("llama-biases"), config)
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(workspace.folder / "theirs")

    settings = {"model.lora.source": "theirs"} | layout(2, tensor=2)
    run = oracle.check(workspace, "llama-biases", settings)
    first = oracle.evaluate(theirs, oracle.samples("llama-biases")[:8])
    assert run.losses[0] == pytest.approx(first["loss"], rel=1e-5)
    settings = oracle.settings(workspace, "llama-biases", settings | {"model.lora.dora": False})
    assert "use_dora" in workspace.train(settings, name="other", status=2).outcome.stderr


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("gpt2", NF4, "transposed"),
        ("mixtral", DORA, "model.lora.dora"),
        ("qwen2", LORA | {"model.lora.modules_to_save": ["head"]}, "names no module"),
        ("qwen2", LORA | {"model.lora.modules_to_save": ["layers"]}, "no adapter is left"),
    ],
)
def test_what_cannot_work_is_refused(oracle, workspace, model, settings, words):
    run = workspace.train(oracle.settings(workspace, model, settings), status=2)
    assert words in run.outcome.stderr
