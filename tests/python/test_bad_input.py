"""Under mpirun, bad input ends every rank with status 2 and one short message."""

import os
import re
import shutil

import pytest

from program import TINY


def refusal(workspace, settings, ranks=2):
    run = workspace.train(settings, ranks=ranks, status=2)
    lines = [line for line in run.outcome.stderr.splitlines() if line.strip()]
    assert 1 <= len(lines) <= 8, run.outcome.stderr
    assert len(set(lines)) == len(lines), run.outcome.stderr
    assert not run.events("step")
    return run.outcome.stderr


def place_of(workspace, key):
    lines = (workspace.folder / "run.toml").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.startswith(f"{key} ="))
    return f"run.toml:{number}:"


@pytest.mark.parametrize(
    ("key", "value", "parts"),
    [
        ("pipeline.stagse", 2, ["stagse", "stages"]),
        ("pipeline.num_microbatches", 2, ["num_microbatches", "chunks"]),
        ("pipeline.stages", "two", ["stages", "two"]),
        ("pipeline.schedule", "1f2b", ["1f2b", "1f1b"]),
        ("pipeline.device_map", "0:0-1,1:2-4", ["device_map"]),
        ("pipeline.device_map", "0:0-3,1:2-4", ["device_map"]),
        ("pipeline.device_map", "0:0-1,1:1-3", ["device_map", "-4"]),
        ("pipeline.layers", [3], ["layers", "4"]),
        ("pipeline.stages", 8, ["stages", "8", "4"]),
        ("pipeline.stages", 4097, ["4097", "4096"]),
        ("pipeline.chunks", 65537, ["65537", "65536"]),
        ("data.train", "absent.txt", ["absent.txt"]),
    ],
    ids=str,
)
def test_bad_key_is_named_by_file_and_line(workspace, key, value, parts):
    message = refusal(workspace, TINY | {key: value})
    assert message.count(place_of(workspace, key.rpartition(".")[2])) == 1, message
    assert all(part in re.sub(r"(?<=\d),(?=\d{3})", "", message) for part in parts), message


def test_ranks_that_do_not_divide_the_workers(workspace):
    message = refusal(workspace, TINY | {"pipeline.stages": 4, "parallel.replicas": 2}, ranks=3)
    assert re.search(r"4 stages .* 2 replicas .* 8 workers", message), message
    assert re.search(r"1, 2, 4\b.* 8", message), message


def test_missing_topology(workspace):
    assert (
        workspace.actorpp("run", "absent.toml", ranks=2, status=2).stderr.count("absent.toml") == 1
    )


def test_topology_that_is_cut_off(workspace):
    (workspace.folder / "cut.toml").write_text('[pipeline]\nstages = 2\nschedule = "1f')
    assert workspace.actorpp("run", "cut.toml", ranks=2, status=2).stderr.count("cut.toml:3:") == 1


def test_unknown_flag(workspace):
    outcome = workspace.actorpp(
        "run", workspace.prepare(TINY).topology, "--fast", ranks=2, status=2
    )
    assert outcome.stderr.count("--fast") == 1


def test_token_outside_the_vocabulary(workspace):
    workspace.write_jsonl("ids.jsonl", [{"input_ids": [1, 2]}] * 40 + [{"input_ids": [1, 999]}])
    message = refusal(workspace, TINY | {"data.train": "ids.jsonl"}, ranks=4)
    assert message.count("ids.jsonl:41") == 1 and "999" in message, message


def test_data_that_is_cut_off(workspace):
    (workspace.folder / "ids.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1,')
    assert refusal(workspace, TINY | {"data.train": "ids.jsonl"}).count("ids.jsonl:2") == 1


@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 3000)], ids=["gone", "cut"]
)
def test_damaged_shard_that_only_one_stage_reads(oracle, workspace, damage):
    model = "llama-bf16-sharded"
    folder = shutil.copytree(oracle.folder(model), workspace.folder / "model")
    shard = max(folder.glob("*.safetensors"))
    damage(shard)
    settings = oracle.settings(workspace, model, {"model.source": folder, "pipeline.stages": 4})
    assert refusal(workspace, settings, ranks=4).count(shard.name) == 1


def test_missing_weights_are_never_a_random_start(oracle, workspace):
    deeper = {"model.config.num_hidden_layers": 5, "pipeline.stages": 2}
    assert "model.layers.4." in refusal(workspace, oracle.settings(workspace, "llama-tied", deeper))


@pytest.mark.parametrize(
    ("key", "value"), [("model_type", "mamba"), ("hidden_act", "cube")], ids=["family", "value"]
)
def test_model_that_is_not_implemented(workspace, key, value):
    assert value in refusal(workspace, TINY | {f"model.config.{key}": value})


@pytest.mark.parametrize("checkpoint_every", [0, 100])
def test_another_models_run_is_left_untouched(workspace, checkpoint_every):
    settings = TINY | {"checkpoint.every": checkpoint_every}
    run = workspace.train(settings)

    def contents():
        return {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}

    before = contents()
    workspace.train(settings | {"model.config.hidden_size": 64}, ranks=2, status=2)
    assert contents() == before


@pytest.mark.parametrize("line", ['{"step": 1, "loss": 2.5}', '{"event": 3}', "step,loss"])
def test_another_programs_metrics_are_left_untouched(workspace, line):
    metrics = workspace.folder / "runs/run/metrics.jsonl"
    metrics.parent.mkdir(parents=True)
    metrics.write_text(line + "\n")
    assert "metrics.jsonl:1" in workspace.train(TINY, status=2).outcome.stderr
    assert [path.read_text() for path in metrics.parent.iterdir()] == [line + "\n"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["chekc", "run.toml"], "did you mean check?"),
        (["run", "run.toml", "-n", 4], "mpirun -n RANKS actorpp run"),
        (["run", "run.toml", "--allow_changes"], "did you mean --allow-changes?"),
        (["check", "run.toml", "one", "two"], '"one" is not expected'),
    ],
)
def test_command_line_slips_name_the_cure(workspace, arguments, phrase):
    assert phrase in workspace.actorpp(*arguments, status=2).stderr


def test_command_of_one_process_is_refused_under_mpirun(workspace):
    outcome = workspace.actorpp("check", workspace.prepare(TINY).topology, ranks=2, status=2)
    assert outcome.output.count("leave out mpirun, and give -n 2") == 1, outcome.output


def test_pythons_nan_in_a_record_is_named(workspace):
    data = workspace.write_jsonl("nan.jsonl", [{"text": "a"}, {"text": "b", "score": float("nan")}])
    error = workspace.train(TINY | {"data.train": data.name}, status=2).outcome.stderr
    assert "nan.jsonl:2" in error and "write null for NaN" in error
