"""[[optimizer.groups]] and Muon, against torch.optim."""

import pytest

from layouts import layout, on_ranks
from program import TINY

MUON = {"optimizer.name": "muon", "optimizer.lr": 0.02, "optimizer.eps": 1e-3}
MUON |= {"optimizer.weight_decay": 0.1, "optimizer.clip_norm": 0.5, "train.batch_size": 21}
LAYOUTS = [
    on_ranks(None),
    on_ranks(2, stages=2, replicas=3),
    on_ranks(None, tensor=3),
    on_ranks(4, replicas=2, tensor=2, zero=1, collectives="native"),
    on_ranks(2, replicas=4, zero=2, zero_group=2, offload={"optimizer": 0.4, "parameters": 0.7}),
    on_ranks(3, replicas=3, tensor=2, sequence_mode="ring", zero=3),
]


def frozen(*globs):
    return {"optimizer.groups": [{"match": glob, "frozen": True} for glob in globs]}


@pytest.mark.parametrize(("where", "ranks"), LAYOUTS)
def test_muon_on_whole_matrices(oracle, workspace, where, ranks):
    oracle.check(workspace, "qwen2", MUON | where, ranks=ranks)


def test_most_of_muons_first_updates_are_exact(oracle, workspace):
    """Wherever no gradient lies on the boundary between two numbers of bf16."""
    from training import train, weights_of

    settings = MUON | layout(1, 2, tensor=2, zero=3) | {"train.steps": 1}
    settings = oracle.settings(workspace, "llama", settings)
    ours = oracle.weights("llama", workspace.train(settings).model)
    start = weights_of(model := oracle.load("llama"))
    theirs = train(model, oracle.samples("llama"), settings).weights
    matrices = [name for name in start if name.endswith("proj.weight")]
    errors = [(ours[n] - theirs[n]).norm() / (theirs[n] - start[n]).norm() for n in matrices]
    assert sorted(errors)[len(errors) // 2] < 1e-5


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3-moe", layout(1, 4, expert=2, tensor=2, zero=1) | {"train.steps": 1}),
        ("gpt2", layout(2, 2, tensor=2, zero=2) | {"optimizer.adjust_lr": "match_rms_adamw"}),
        ("t5", layout(2, tensor=2) | {"optimizer.groups": [{"match": "*bias*", "muon": False}]}),
    ],
)
def test_muon_on_other_families(oracle, workspace, model, settings):
    oracle.check(workspace, model, MUON | settings)


def test_unfreezing_starts_adam_again(oracle, workspace):
    adam = {"optimizer.name": "adamw", "optimizer.lr": 0.001, "checkpoint.every": 1}
    settings = oracle.settings(workspace, "qwen2", adam | layout(2))
    run = workspace.train(settings | {"optimizer.groups": [{"match": "*mlp*", "frozen": True}]})
    before = oracle.weights("qwen2", run.model)
    workspace.prepare(settings | {"train.steps": len(run.steps) + 1})
    said = workspace.actorpp("run", run.topology, "--allow-changes", ranks=2).stderr
    assert said.count("starts afresh") == 1
    # Adam's first step is the rate, whatever the gradient.
    for name, weight in oracle.weights("qwen2", run.model).items():
        if name.endswith("_proj.weight"):
            assert abs(weight - before[name]).mean() == pytest.approx(0.001, rel=0.01), name


def test_muon_on_the_emulated_gpu(oracle, workspace):
    workspace.use_gpus(4)
    groups = [{"match": "*.0.mlp.*", "frozen": True}, {"match": "*q_proj*", "lr_scale": 2}]
    settings = MUON | layout(1, 2, tensor=2, zero=1, offload="optimizer")
    oracle.check(workspace, "qwen2", settings | {"optimizer.groups": groups}, ranks=2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_and_frozen_weights_resume_to_the_bit_without_the_source(oracle, workspace, precision):
    import shutil

    shutil.copytree(oracle.folder("qwen2"), base := workspace.folder / "base")
    settings = MUON | frozen("*embed*", "*.1.mlp.*") | layout(2, 2, zero=1, layers=[1, 3])
    settings |= {"model.source": base, "checkpoint.every": 1, "checkpoint.keep": 1}
    settings = oracle.settings(workspace, "qwen2", settings | {"train.precision": precision})
    whole = workspace.train(settings | {"train.steps": 5}, name="whole")
    workspace.train(settings | {"train.steps": 2})
    shutil.rmtree(base)
    run = workspace.train(settings | {"train.steps": 5, "pipeline.layers": [3, 1]})
    assert run.losses == whole.losses
    ours, unbroken, source = (
        oracle.weights("qwen2", each) for each in (run.model, whole.model, None)
    )
    assert all(ours[name].equal(unbroken[name]) for name in ours)
    assert ours["model.embed_tokens.weight"].equal(source["model.embed_tokens.weight"])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_first_group_that_matches_applies(oracle, workspace, optimizer):
    groups = [
        {"match": "*.1.*.k_proj.*", "frozen": True},
        {"match": "*_proj.bias", "lr_scale": 3, "weight_decay": 0.2},
        {"match": "*.self_attn.*", "lr_scale": 0.25, "weight_decay": 0},
    ]
    settings = {"optimizer.groups": groups, "optimizer.weight_decay": 0.5, "optimizer.eps": 1e-3}
    settings |= {"optimizer.name": optimizer, "optimizer.lr": 0.01, "optimizer.warmup_ratio": 0.4}
    oracle.check(workspace, "qwen2", settings | layout(2, 2, tensor=2, zero=2), ranks=2)


@pytest.mark.parametrize(
    ("model", "trained"),
    [
        ("qwen2", "*.2.*v_proj.bias"),
        ("gpt2", "*wpe*"),
        ("gpt-oss", "*.1.*sinks"),
        ("gpt-oss", "*_bias"),
        ("gpt-oss", "*router.bias"),
        ("qwen3.5", "*A_log"),
        ("qwen3", "*k_norm*"),
        ("t5", "decoder*relative_attention_bias*"),
        ("llama-tied", "*embed_tokens*"),
    ],
)
def test_a_parameter_trains_while_all_others_are_frozen(oracle, workspace, model, trained):
    groups = [{"match": trained}, {"match": "*", "frozen": True}]
    mode = "none" if model == "t5" else "split_gather"
    where = layout(2, 2, tensor=2, zero=3, sequence_mode=mode, schedule="zb-h1")
    oracle.check(workspace, model, where | {"optimizer.groups": groups, "optimizer.lr": 0.5})


@pytest.mark.parametrize(
    ("glob", "words"),
    [("embed_tokens", '"*embed_tokens*" does'), ("*vision*", "matches no"), ("*", "freeze every")],
)
def test_a_group_without_effect_is_refused(workspace, glob, words):
    said = workspace.train(TINY | frozen(glob), status=2).outcome.stderr
    assert words in said and "run.toml:" in said
