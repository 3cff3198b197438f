"""Trains each causal language model of transformers on that library's own layers, at toy size.

Every parameter's update is compared with torch.optim's on the unsplit model. It prints Markdown.
"""

import argparse
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers

import actorpp
import actorpp._transformers  # before the forks, which would each import it
from program import ROOT, Run, to_toml
from samples import SEQ_LEN, ragged_samples
from toy_models import FAMILIES, load_toy, save_toy, train_unsplit
from training import Training, assert_same_training, weights_of

SETTINGS = {
    "model.backend": "transformers",
    "data.seq_len": SEQ_LEN,
    "data.shuffle": False,
    "data.tokenizer": "bytes",
    "pipeline.stages": 2,
    "pipeline.chunks": 2,
    "pipeline.schedule": "zb-h1",
    "train.steps": 2,
    "train.batch_size": 4,
    "train.threads": 1,
    "optimizer.name": "sgd",
    "optimizer.lr": 0.01,
    "optimizer.clip_norm": 0,
    "checkpoint.every": 0,
}
SAMPLES = ragged_samples(encoder_decoder=False, count=8)
TIME_LIMIT_SECONDS = 60
PAGE = ROOT / "docs/transformers.md"
BEGIN, END = "<!-- families begin -->", "<!-- families end -->"


def first_line(error):
    text = re.sub(r"^\S*run\.toml:\d+: model\.source: (this \S+ model )?", "", str(error))
    return " ".join(text.split())[:150].replace("|", "/")


def rounding_note(source, expected, start):
    exact = load_toy(source).double()
    training = train_unsplit(exact, SAMPLES, SETTINGS)
    training.weights = weights_of(exact.float())
    try:
        assert_same_training(expected, training, start)
    except AssertionError:
        return ", as transformers' own fp32 is from its float64"
    return ""


def try_family(family, folder, overrides):
    """Why it does not pass, or None."""
    try:
        unsplit = load_toy(save_toy(family, folder / "source"))
        start = weights_of(unsplit)
        expected = train_unsplit(unsplit, SAMPLES, SETTINGS)
    except Exception:
        traceback.print_exc(limit=-2)
        return "Untested: transformers itself did not train the toy config on tokens alone"
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in SAMPLES))
    files = {"model.source": folder / "source", "data.train": "train.jsonl"}
    run = Run(folder / "run.toml", folder / "run")
    run.topology.write_text(to_toml(files | SETTINGS | {"output.dir": run.dir}))
    try:
        with actorpp.Runtime(
            run.topology, overrides=overrides, on_warning=lambda _: None
        ) as runtime:
            runtime.train()
            is_exact = runtime.topology()["train"]["precision"] == "fp32"
        trained = Training(run.steps, weights_of(load_toy(run.model)))
        if is_exact:
            assert_same_training(trained, expected, start)
        else:
            theirs = [step["loss"] for step in expected.steps]
            torch.testing.assert_close(run.losses, theirs, rtol=0.02, atol=0)
    except actorpp.InputError as error:
        traceback.print_exc(limit=0)
        return f"Refused: {first_line(error)}"
    except AssertionError:
        traceback.print_exc(limit=0)
        if not is_exact:
            return "Its loss is off by more than 2%"
        return "Off by more than the tolerance" + rounding_note(folder / "source", expected, start)
    except Exception as error:
        traceback.print_exc(limit=-2)
        return f"Fails: {first_line(error)}"
    return None


def in_own_process(task):
    """A crash or a hang is then one family's result."""
    family, overrides = task
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if (child := os.fork()) == 0:
            torch.set_num_threads(1)  # after a fork, before threads race to make its pool anew
            signal.alarm(TIME_LIMIT_SECONDS)
            os.dup2(os.open(folder / "log", os.O_CREAT | os.O_WRONLY), sys.stderr.fileno())
            (folder / "result").write_text(json.dumps(try_family(family, folder, overrides)))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result = (
            f"Fails: status {status}" if status else json.loads((folder / "result").read_text())
        )
        details = f"\n{(folder / 'log').read_text()[-900:]}" if result else ""
        print(f"{family}: {result or 'passes'}{details}", file=sys.stderr, flush=True)
        return result


def markdown(results):
    reasons = {}
    for family, reason in results.items():
        reasons.setdefault(reason, []).append(f"`{family}`")
    passed = len(reasons.pop(None, []))
    rows = [f"| {', '.join(names)} | {reason} |" for reason, names in sorted(reasons.items())]
    share = f"{passed} of the {len(results)} families"
    lines = [f"In transformers {transformers.__version__}, {share} pass.", ""]
    return "\n".join(lines + ["| The others | Result |", "|---|---|", *rows] * bool(rows))


def main():
    parser = argparse.ArgumentParser(prog="scripts/families", description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, help="default: all")
    parser.add_argument("--set", action="append", default=[], metavar="TABLE.KEY=VALUE")
    parser.add_argument("--page", action="store_true", help=f"put the result in {PAGE.name}")
    args = parser.parse_args()
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"transformers has no causal language model {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018 - it imports most of what the others need
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(in_own_process, [(each, args.set) for each in args.families], 1)
    print(text := markdown(dict(zip(args.families, results, strict=True))))
    if args.page:
        before, after = re.split(f"(?<={BEGIN}).*(?={END})", PAGE.read_text(), flags=re.DOTALL)
        PAGE.write_text(f"{before}\n\n{text}\n\n{after}")


if __name__ == "__main__":
    main()
