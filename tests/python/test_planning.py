"""check, simulate and plan, through the real program."""

import json
import subprocess

import pytest

from program import ACTORPP, ROOT, TINY, Run

BARE = ["simulate", "--stages", 4, "--chunks", 8]
TINY_T5 = {
    "model.config.model_type": "t5",
    "model.config.vocab_size": 64,
    "model.config.d_model": 16,
    "model.config.d_kv": 8,
    "model.config.d_ff": 32,
    "model.config.num_layers": 3,
    "model.config.num_heads": 2,
    "data.train": "random",
    "data.seq_len": 8,
}


def example(name):
    return ROOT / f"examples/{name}.toml"


@pytest.mark.parametrize(
    ("schedule", "makespan", "span", "in_flight"),
    [
        ("1f1b", 33, 33, [4, 3, 2, 1]),
        ("interleaved", 28.5, 28.5, [5.5, 4.5, 3.5, 2.5]),
        ("zb-h1", 27, 27, [4, 4, 4, 4]),
        ("zb-h2", 27, 24, [7, 7, 7, 7]),
        ("zbv", 25.5, 24, [4, 4, 4, 4]),
    ],
)
def test_simulate_from_bare_costs(workspace, schedule, makespan, span, in_flight):
    answer = workspace.actorpp(*BARE, "--schedule", schedule, "--json").json()
    assert (answer["makespan"], answer["span"]) == (makespan, span)
    assert answer["bubble"] == pytest.approx(1 - 24 / makespan)
    assert answer["peak_in_flight"] == in_flight


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--costs", "1,1"], "F,B,W,C"),
        (["--costs", "1,-1,1,0"], "F,B,W,C"),
        (["--schedule", "gpipe", "--max-in-flight", 4], "gpipe holds 8"),
        (["--hardware", "h100"], "need a topology"),
        (["--trace", "missing/trace.json"], "--trace"),
    ],
)
def test_simulate_refuses(workspace, arguments, phrase):
    assert phrase in workspace.actorpp(*BARE, *arguments, status=2).stderr


@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"pipeline.schedule": "zbv", "model.config.tie_word_embeddings": True},
        TINY | {"model.lora.rank": 2, "pipeline.recompute": True},
        TINY_T5,
    ],
    ids=["tied", "lora", "t5"],
)
def test_simulate_times_a_topology_and_writes_its_trace(workspace, settings):
    topology = workspace.prepare(settings | {"pipeline.stages": 2}).topology
    answer = workspace.actorpp("simulate", topology, "-n", 4, "--json", "--trace", "t.json").json()
    assert answer["costs"].startswith("timed on this machine")
    assert 0 < answer["span"] <= answer["makespan"] < answer["step_seconds"]
    assert len(answer["peak_in_flight"]) == len(answer["peak_memory_bytes"]) == 4
    events = json.loads((workspace.folder / "t.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["ph"] == "X"} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("parallel", "axes"),
    [
        ({"tensor": 2, "sequence_mode": "ring", "zero": 3}, ["tensor", "replicas"]),
        (
            {"tensor": 2, "sequence": 2, "sequence_mode": "ring_attn", "offload": "all"},
            ["tensor", "sequence", "replicas", "offload"],
        ),
    ],
)
def test_simulate_times_a_part_and_counts_its_traffic(workspace, parallel, axes):
    settings = {f"parallel.{key}": value for key, value in parallel.items()}
    topology = workspace.prepare(TINY | settings).topology
    answer = workspace.actorpp("simulate", topology, "-n", 4, "--json", "--trace", "t.json").json()
    assert answer["costs"].startswith("timed on this machine")
    assert list(answer["traffic"]) == axes
    assert all(answer[key] == parallel[key] for key in ["tensor", "sequence_mode"])
    events = json.loads((workspace.folder / "t.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["ph"] == "X"} == {0, 1, 2, 3}


@pytest.mark.parametrize("command", ["check", "simulate", "plan", "run"])
def test_every_command_refuses_a_sequence_mode_on_t5(workspace, command):
    settings = TINY_T5 | {"parallel.tensor": 2, "parallel.sequence_mode": "ring"}
    error = workspace.actorpp(command, workspace.prepare(settings).topology, status=2).stderr
    assert "parallel.sequence_mode" in error
    assert "t5 has an encoder" in error


def test_check_reports_a_missing_data_file(workspace):
    topology = workspace.prepare(TINY | {"data.eval": "absent.txt"}).topology
    assert "absent.txt does not exist" in workspace.actorpp("check", topology, status=2).stderr


@pytest.mark.parametrize(
    ("name", "parameters", "verdict"),
    [
        ("qwen2-7b", 7_615_616_512, "fits an 80 GB device"),
        ("qwen2-72b", 72_706_203_648, "does not fit a 40 GB or an 80 GB device"),
        ("t5-11b", 11_307_321_344, "does not fit a 40 GB one"),
    ],
)
def test_check_on_large_models(workspace, name, parameters, verdict):
    assert verdict in workspace.actorpp("check", example(name), "-n", 4).stdout
    answer = workspace.actorpp("check", example(name), "-n", 4, "--json").json()
    assert (answer["mode"], answer["parameters"]) == ("PP", parameters)
    assert [worker["device"] for worker in answer["workers"]] == [f"cuda:{n}" for n in range(4)]
    assert sum(answer["peak_memory_bytes"]) > 16 * parameters


def test_plan_writes_a_topology_that_runs(workspace):
    topology = workspace.prepare(TINY).topology
    (workspace.folder / "plans").mkdir()
    command = ["plan", topology, "-n", 2, "--json", "-o"]
    best = workspace.actorpp(*command, "plans/best.toml").json()["plans"][0]
    run = Run(workspace.folder / "plans/best.toml", workspace.folder / "runs/best")
    workspace.actorpp("run", run.topology, ranks=2)
    (start,) = run.events("start")
    assert all(start[key] == best[key] for key in ["stages", "replicas", "tensor", "layers"])
    assert "name another file" in workspace.actorpp(*command, topology, status=2).stderr
    assert "No such file" in workspace.actorpp(*command, "absent/best.toml", status=2).stderr
    assert "runs/" not in run.topology.read_text()


def test_answer_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        command = [ACTORPP, *map(str, BARE), "--json"]
        assert subprocess.run(command, stdout=full, check=False).returncode == 1


@pytest.mark.parametrize(("name", "ranks"), [("qwen2-72b", 64), ("llama-405b", 4096)])
def test_plan_for_a_large_model_fits_by_check(workspace, name, ranks):
    command = ["plan", example(name), "-n", ranks, "--memory", "80GB", "--json", "-o", "p.toml"]
    best = workspace.actorpp(*command).json()["plans"][0]
    checked = workspace.actorpp("check", "p.toml", "-n", ranks, "--json").json()
    assert all(checked[key] == best[key] for key in ["tensor", "sequence", "zero", "offload"])
    assert len(checked["workers"]) == len(checked["peak_memory_bytes"]) == ranks
    assert max(checked["peak_memory_bytes"]) == best["peak_memory_bytes"] <= 80e9


def test_plan_says_how_many_devices_would_fit(workspace):
    command = ["plan", example("t5-11b"), "--memory", "10GB", "--json", "-n"]
    outcome = workspace.actorpp(*command, 4, status=2)
    assert outcome.json() == {"fits": False, "devices_needed": 7, "plans": []}
    assert "7 devices would" in outcome.stderr
    assert workspace.actorpp(*command, 7).json()["fits"]
