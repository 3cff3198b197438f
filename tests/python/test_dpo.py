"""Direct preference optimization, against TRL's DPOTrainer and on every layout."""

import random
import shutil

import pytest

from layouts import layout, on_ranks
from program import TINY
from tiny_tokenizers import TEMPLATES, save_tokenizer, untagged, words

DPO = {"train.objective": "dpo", "dpo.beta": 0.3}
METRICS = ["rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"]
METRICS += ["logps/chosen", "logps/rejected"]


def draw_pair(draw, form):
    prompt, chosen, rejected = (f"{start} {words(draw.randint(1, 6), draw)}" for start in "abc")
    if form == "strings":
        return {"prompt": prompt, "chosen": " " + chosen, "rejected": " " + rejected}
    if form == "whole strings":
        return {"chosen": f"{prompt} {chosen}", "rejected": f"{prompt} {rejected}"}
    asked = [{"role": "user", "content": prompt}]
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in (chosen, rejected))
    if form == "messages":
        return {"prompt": asked, "chosen": chosen, "rejected": rejected}
    return {"chosen": asked + chosen, "rejected": asked + rejected}


@pytest.mark.parametrize("form", ["strings", "whole strings", "messages", "whole messages"])
def test_trains_as_trls_trainer(workspace, form):
    import datasets
    import torch
    import transformers
    import trl

    from training import Training, assert_same_training, weights_of

    folder = workspace.folder / "model"
    tokenizer = save_tokenizer(folder, around="<s> $A", template=untagged(TEMPLATES["plain"]))
    tokenizer.pad_token = "</s>"
    config = {key.split(".")[2]: value for key, value in TINY.items() if "model.config" in key}
    config |= {"vocab_size": 400, "attention_dropout": 0.2, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    model.save_pretrained(folder)
    # TRL's disable_dropout misses the attention's, which is no module.
    for block in model.model.layers:
        block.self_attn.attention_dropout = 0.0
    start = weights_of(model)
    draw = random.Random(form)
    pairs = [draw_pair(draw, form) for _ in range(6)]

    arguments = trl.DPOConfig(
        output_dir=workspace.folder / "trl",
        max_steps=3,
        per_device_train_batch_size=len(pairs),
        beta=0.3,
        optim="sgd",
        learning_rate=0.002,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.0)
    data = datasets.Dataset.from_list(pairs)
    trainer = trl.DPOTrainer(
        model, reference, arguments, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()

    settings = DPO | {"model.source": folder, "data.train": workspace.write_jsonl("a.jsonl", pairs)}
    settings |= {"train.steps": 3, "train.batch_size": len(pairs), "optimizer.name": "sgd"}
    run = workspace.train(
        settings | {"optimizer.lr": 0.002, "optimizer.clip_norm": 0} | layout(2, 2)
    )
    # In the first step the rewards are rounding errors.
    for ours, theirs in zip(run.steps[1:], trainer.state.log_history[1:3], strict=True):
        names = ["loss", *METRICS]
        assert [ours[name] for name in names] == pytest.approx(
            [theirs[n] for n in names], rel=1e-4, abs=1e-5
        )
    ours = weights_of(transformers.AutoModelForCausalLM.from_pretrained(run.model))
    assert_same_training(Training([], ours), Training([], weights_of(model)), start)


@pytest.mark.parametrize(
    ("where", "ranks"),
    [
        on_ranks(2, stages=2, replicas=3, schedule="zbv", chunks=4, zero=3),
        on_ranks(None, tensor=2, sequence=3, sequence_mode=["ring", "ring_attn"]),
        on_ranks(2, stages=2, sequence=2, sequence_mode="all_to_all", zero=1),
    ],
)
@pytest.mark.parametrize("adapter", [{}, {"model.lora.rank": 2}], ids=["whole", "lora"])
def test_every_layout(oracle, workspace, adapter, where, ranks):
    oracle.check(workspace, "llama-tied", DPO | adapter | where, ranks=ranks)


def test_a_context_worker_with_nothing_to_score_under_zero_3(oracle, workspace):
    pairs = [{"prompt": "a long prompt", "chosen": "x", "rejected": "y"}]
    where = layout(sequence=3, sequence_mode="all_to_all", zero=3)
    oracle.check(workspace, "llama-tied", DPO | where, samples=pairs)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("t5", layout(2, tensor=2)),
        ("mixtral", layout(1, 4, expert=2, chunks=3) | {"moe.balance": "sample"}),
        ("gemma3", layout(2) | {"data.pack": True, "train.batch_size": 3}),
    ],
)
def test_other_families(oracle, workspace, model, settings):
    oracle.check(workspace, model, DPO | settings)


def test_a_step_of_muon(oracle, workspace):
    muon = {"optimizer.name": "muon", "optimizer.lr": 0.01, "optimizer.eps": 1e-3}
    settings = DPO | muon | {"train.steps": 1, "train.batch_size": 16}
    oracle.check(workspace, "t5", settings | layout(2, 2, tensor=2, zero=2), ranks=2)


def test_on_the_emulated_gpu(oracle, workspace):
    workspace.use_gpus(4)
    settings = DPO | layout(2, tensor=2) | {"model.lora.rank": 2, "model.quantize": "nf4"}
    oracle.check(workspace, "qwen2", settings | {"data.eval": "train.jsonl"}, ranks=2)


def test_the_reference_is_scored_once_and_never_held(oracle, workspace):
    shutil.copytree(oracle.folder("qwen2"), base := workspace.folder / "base")
    settings = DPO | layout(2, 2, zero=1) | {"model.source": base, "checkpoint.every": 1}
    settings |= {"data.shuffle": True, "data.eval_fraction": 0.2, "train.eval_every": 2}
    settings = oracle.settings(workspace, "qwen2", settings | {"train.steps": 5})

    def train(name, cache, **more):
        env = {"ACTORPP_CACHE": str(workspace.folder / cache)}
        return workspace.train(settings | more, name=name, env=env)

    whole = train("whole", "one")
    assert "Scoring 34 sequences" in whole.outcome.stderr
    assert "Scoring 16 sequences" in train("run", "two", **{"train.steps": 1}).outcome.stderr
    assert "Scoring 18 sequences" in train("run", "two", **{"train.steps": 3}).outcome.stderr
    shutil.rmtree(base)
    resumed = train("run", "two")
    assert "Scoring" not in resumed.outcome.stderr
    assert resumed.losses == whole.losses
    last = whole.events("eval")[-1]
    assert resumed.events("eval")[-1] == last and last["perplexity"] is None
    assert set(METRICS) < last.keys()
    env = {"ACTORPP_CACHE": str(workspace.folder / "two")}
    evaluated = workspace.actorpp("eval", "run.toml", "--json", env=env).json()
    assert evaluated == last

    plain = workspace.train(oracle.settings(workspace, "qwen2", layout(2, 2, zero=1)), name="sft")
    assert whole.events("end")[0]["held_bytes"] == plain.events("end")[0]["held_bytes"]


@pytest.mark.parametrize(
    ("record", "settings", "said"),
    [
        ({"prompt": "a", "chosen": "b"}, DPO, 'a.jsonl:1: the record has no "rejected"'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, 'train.objective = "dpo"'),
        ({"prompt": "a" * 20, "chosen": "b", "rejected": "c"}, DPO, "longer than data.seq_len"),
    ],
)
def test_bad_pairs_are_named(workspace, record, settings, said):
    settings = TINY | settings | {"data.train": workspace.write_jsonl("a.jsonl", [record]).name}
    assert said in workspace.train(settings, status=2).outcome.stderr
