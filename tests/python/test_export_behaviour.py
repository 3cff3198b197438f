"""An export gives its run's loss in transformers or PEFT, tokenizes alike and stops as taught."""

import json
import random
import shutil

import pytest

from layouts import AS_EVAL_RUNS
from long_runs import settings_for
from oracle import DEFAULTS
from samples import IGNORED, VOCAB_SIZE
from test_random_layouts import draw_workers, workers_in
from tiny_tokenizers import TEMPLATES, save_tokenizer, untagged

QUESTION, ANSWER = "it's 2024 cafe\u0301", "語 2024"
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
LORA = {"model.lora.targets": ["all-linear", "lm_head"], "model.lora.alpha": 32}
# Training ends before the loss is so near 0 that Adam overshoots.
RANDOM_BASE = {"model.init": "random", "train.steps": 40, "optimizer.lr": 0.005}
SCALED = {"model.config.rope_scaling": {"rope_type": "linear", "factor": 4}}
# The model, the tokenizer's kind, whether the data is a conversation, and the settings.
CASES = {
    "foreign tokenizer": ("qwen2", "byte-level", False, {}),
    "foreign tokenizer, Qwen3": ("qwen3", "byte-level", False, {}),
    "end of turn": ("llama-tied", "sentencepiece", True, {}),
    "adapter with overrides": ("qwen2", "byte-level", True, LORA | SCALED),
    "adapter on a random base": ("gpt2", "metaspace", False, LORA | RANDOM_BASE),
    "adapter on a GPU": ("qwen2", "byte-level", False, LORA | {"train.steps": 2}),
}


def load(folder):
    import peft
    import transformers

    if (folder / "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder).eval()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def small_layout(oracle, model, seed):
    draw = random.Random(seed)
    while True:
        where, ranks = draw_workers(draw, oracle, model)
        if 2 <= workers_in(where) <= 4:
            where |= {"pipeline.chunks": 1, "pipeline.microbatch_size": None}
            return where, ranks and 2 if workers_in(where) != 3 else None


@pytest.mark.parametrize("name", CASES)
def test_export_behaves_as_trained(oracle, workspace, name):
    import torch
    import transformers

    model, kind, chat, settings = CASES[name]
    on_gpu = "GPU" in name
    if on_gpu:
        workspace.use_gpus(2)
    source = shutil.copytree(oracle.folder(model), workspace.folder / "source")
    tokenizer = save_tokenizer(workspace.folder / "tokenizer", kind, "<s> $A")
    assert len(tokenizer) > VOCAB_SIZE
    template = workspace.folder / "chat.jinja"
    template.write_text(untagged(TEMPLATES["plain"]), encoding="utf-8-sig", newline="\r\n")
    record = {"messages": CHAT} if chat else {"prompt": QUESTION, "completion": ANSWER}
    data = workspace.write_jsonl("one.jsonl", [record]).name
    where, ranks = small_layout(oracle, model, name)
    print(where, ranks)
    base = {"model.source": "./source", "model.config.vocab_size": len(tokenizer) + 3}
    base |= {"data.tokenizer": "./tokenizer", "data.chat_template": template.name}
    base |= {"data.train": data, "data.eval": data, "data.seq_len": 96, "train.batch_size": 3}
    base |= {"train.steps": 60, "optimizer.lr": 0.01}
    run = workspace.train(base | where | settings, ranks=ranks)
    assert f"Model:  {run.model}" in run.outcome.stdout
    for gone in (source, workspace.folder / "tokenizer"):
        shutil.rmtree(gone)
    template.unlink()

    exported = transformers.AutoTokenizer.from_pretrained(run.model)
    assert exported(QUESTION + ANSWER).input_ids == tokenizer(QUESTION + ANSWER).input_ids
    if chat:
        prompt = exported.apply_chat_template(CHAT[:1], add_generation_prompt=True).input_ids
        ids = exported.apply_chat_template(CHAT).input_ids
    else:
        prompt, ids = exported(QUESTION).input_ids, exported(QUESTION + ANSWER + "</s>").input_ids
    labels = [IGNORED] * len(prompt) + ids[len(prompt) :]
    workspace.actorpp("export", run.dir, "again")
    folders = [run.model, workspace.folder / "again"]
    if "model.lora.alpha" in settings:
        workspace.actorpp("export", run.model, "merged", "--merge-lora")
        folders.append(workspace.folder / "merged")
    (event,) = run.events("eval")
    for folder in folders:
        theirs = load(folder)
        loss = theirs(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        assert loss == pytest.approx(event["loss"], rel=1e-4, abs=1e-6), folder
        if not on_gpu:
            assert theirs.generate(torch.tensor([prompt]), max_new_tokens=40)[0].tolist() == ids
    if not on_gpu:
        command = ["generate", run.dir, "--json", "--prompt", QUESTION, *["--chat"] * chat]
        assert workspace.actorpp(*command).json()["token_ids"] == ids[len(prompt) :]


@pytest.mark.parametrize("model", ["qwen2", "gpt2", "t5-flan"])
def test_a_grown_vocabulary_starts_as_in_transformers(oracle, workspace, model):
    import torch

    settings = {"model.config.vocab_size": VOCAB_SIZE + 70, "optimizer.lr": 0, "parallel.zero": 3}
    settings |= {"parallel.tensor": 2, "parallel.replicas": 2, "train.steps": 1}
    run = workspace.train(oracle.settings(workspace, model, settings))
    theirs = oracle.load(model)
    before = {name: weight.clone() for name, weight in theirs.state_dict().items()}
    ours = oracle.load(model, run.model).state_dict()
    grown = [name for name in ours if ours[name].shape != before[name].shape]
    assert "lm_head.weight" in grown
    for name in ours:
        assert torch.equal(ours[name][: len(before[name])], before[name]), name
    theirs.resize_token_embeddings(VOCAB_SIZE + 70)
    # transformers adds noise of about 3e-5 of the rows' spread.
    torch.testing.assert_close(
        ours[grown[0]], theirs.state_dict()[grown[0]].float(), rtol=0, atol=2e-4
    )


def test_an_adapter_on_its_source_names_it_and_copies_nothing(oracle, workspace):
    settings = {"model.lora.rank": 2, "model.config.attention_dropout": 0.1}
    settings |= {"data.eval": "train.jsonl"} | AS_EVAL_RUNS
    run = workspace.train(oracle.settings(workspace, "qwen2", settings))
    config = json.loads((run.model / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(oracle.folder("qwen2"))
    assert not (run.model / "base").exists()

    alone = shutil.copytree(run.model, workspace.folder / "alone")
    command = ["eval", alone, "--json", "--set", "data.eval=train.jsonl"]
    for key in ("data.seq_len", "train.batch_size"):
        command += ["--set", f"{key}={DEFAULTS[key]}"]
    assert [workspace.actorpp(*command).json()] == run.events("eval")
    beside = shutil.copytree(oracle.folder("qwen2"), alone.parent / "beside")
    shutil.copytree(alone, beside, dirs_exist_ok=True)
    for source in (alone, beside):
        again = oracle.settings(workspace, "qwen2", {"model.source": source})
        assert "PEFT adapter" in workspace.train(again, name="on", status=2).outcome.stderr


def test_a_t5_with_a_merged_head_needs_no_scale(oracle, workspace):
    """transformers 4 scales the decoder's output only if the head is tied, and 5 by its own key."""
    settings = {"model.lora.targets": ["lm_head"], "data.eval": "train.jsonl"}
    run = workspace.train(oracle.settings(workspace, "t5", settings))
    workspace.actorpp("export", run.dir, "merged", "--merge-lora")
    config = json.loads((workspace.folder / "merged/config.json").read_text())
    assert config["scale_decoder_outputs"] is config["tie_word_embeddings"] is False
    theirs = oracle.evaluate(oracle.load("t5", workspace.folder / "merged"), oracle.samples("t5"))
    assert theirs["loss"] == pytest.approx(run.events("eval")[0]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {"initializer_factor": 1, "layer_norm_epsilon": 1, "is_decoder": 0}),
        ("llama", {"rms_norm_eps": 0, "initializer_range": 2, "use_cache": 0, "bos_token_id": 1.0}),
        ("gpt2", {"initializer_range": 1, "layer_norm_epsilon": 1, "summary_use_proj": 1}),
    ],
)
def test_transformers_takes_the_types_in_a_config(workspace, family, config):
    import transformers

    from long_runs import settings_for

    run = workspace.train(settings_for(workspace, family, **config) | {"train.steps": 1})
    assert transformers.AutoConfig.from_pretrained(run.model).model_type == family


def test_an_adapter_whose_local_source_has_changed_is_refused(workspace):
    settings = settings_for(workspace, vocab_size=100_000)
    source = workspace.train(settings | {"train.steps": 1}, name="base").model
    settings = {key: value for key, value in settings.items() if not key.startswith("model.")}
    settings |= {"model.source": source, "data.tokenizer": "bytes", "model.lora.rank": 2}
    run = workspace.train(settings | {"train.steps": 1})
    weights = bytearray((source / "model.safetensors").read_bytes())
    assert len(weights) > 2**22  # so that a hash of samples misses the last weight
    weights[-4] ^= 1
    (source / "model.safetensors").write_bytes(weights)

    for trained in (run.model, run.dir):
        merging = workspace.actorpp("export", trained, "merged", "--merge-lora", status=2)
        assert "has changed since the adapter" in merging.stderr
    resuming = workspace.train(settings | {"train.steps": 2}, status=2)
    assert "has changed since the adapter" in resuming.outcome.stderr
