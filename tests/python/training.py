"""Trains an unsplit model with torch.optim, and compares two trainings."""

import math
from dataclasses import dataclass

import pytest
import torch
import transformers

from optimizers import Optimizers
from routing import route, routers_of, update_biases
from samples import IGNORED, sequences_of

TOLERANCE = 1e-4
# Muon rounds its input to bf16 and iterates in bf16, so a gradient's last bit can change its second
# digit. Orthogonalizing shards in place of whole matrices is off by 30% and more.
MUON_TOLERANCE = 5e-2


@dataclass
class Training:
    steps: list  # as in metrics.jsonl
    weights: dict  # at the end
    with_gradient: frozenset = frozenset()  # names, for an update that may round to nothing


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.state_dict().items()}


def score(model, sample):
    """One sample's summed loss, scored tokens and right guesses. Alone, it needs no padding."""
    ids = torch.tensor([sample["input_ids"]])
    labels = torch.tensor([sample.get("labels", sample["input_ids"])])
    shift = 0 if model.config.is_encoder_decoder else 1
    targets = labels[0, shift:]
    count = int((targets != IGNORED).sum())
    if count == 0:
        return torch.zeros(()), 0, 0
    output = model(input_ids=ids, labels=labels, use_cache=False)
    right = int((output.logits[0, : len(targets)].argmax(-1) == targets).sum())
    return output.loss * count, count, right


def evaluate(model, samples):
    with torch.no_grad():
        scores = [score(model, sample) for sample in samples]
    loss, tokens, right = (float(sum(column)) for column in zip(*scores, strict=True))
    loss /= tokens
    return {
        "loss": loss,
        "perplexity": math.exp(loss),
        "accuracy": right / tokens,
        "tokens": tokens,
    }


def preference_scores(model, reference, pairs, beta):
    """TRL's figures for each pair, which test_dpo.py holds this to."""

    def log_probs(of):
        sides = [sequences_of(pair, model.config.is_encoder_decoder) for pair in pairs]
        return torch.stack([torch.stack([-score(of, side)[0] for side in pair]) for pair in sides])

    own = log_probs(model)
    with torch.no_grad():
        rewards = -beta * log_probs(reference)
    rewards = rewards + beta * own
    margins = rewards[:, 0] - rewards[:, 1]
    figures = {"loss": -torch.nn.functional.logsigmoid(margins), "rewards/margins": margins}
    return figures | {"logps/chosen": own[:, 0], "logps/rejected": own[:, 1]}


def make_scheduler(optimizer, option, steps):
    name, warmup = option("schedule", "constant"), option("warmup_steps", 0)
    warmup = warmup or math.ceil(option("warmup_ratio", 0) * steps)
    floor, decay = option("min_lr", 0), option("decay_steps", None)
    if name == "wsd" or floor or decay:
        # transformers has all of these as a warm-up, a stable part and a decay, but starts the
        # warm-up at the floor.
        decay = decay if name == "wsd" else (decay or steps) - warmup
        factor = transformers.get_wsd_schedule(
            torch.optim.SGD([torch.zeros(1)]),
            num_warmup_steps=warmup,
            num_stable_steps=steps - warmup - decay if name == "wsd" else 0,
            num_decay_steps=decay,
            decay_type="cosine" if name == "cosine" else "linear",
            min_lr_ratio=floor / option("lr", 3e-4),
        ).lr_lambdas[0]
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: step / warmup if step < warmup else factor(step)
        )
    if name in ("linear", "cosine"):
        return transformers.get_scheduler(name, optimizer, warmup, steps)
    ramp = transformers.get_constant_schedule_with_warmup(optimizer, warmup)
    if name == "constant":
        return ramp
    stairs = torch.optim.lr_scheduler.StepLR(
        optimizer, option("step_size", 0), option("gamma", 0.1)
    )
    if warmup == 0:
        return stairs
    return torch.optim.lr_scheduler.SequentialLR(optimizer, [ramp, stairs], [warmup])


def train(model, samples, settings, reference=None):
    """Follows the topology's [train] and [optimizer], on the samples in file order.

    A sample that is a list is a pack. With a `reference` they are preference pairs.
    """

    def option(key, default):
        return settings.get(f"optimizer.{key}", default)

    optimizer = Optimizers(model, option)
    parameters = optimizer.parameters
    schedulers = [make_scheduler(each, option, settings["train.steps"]) for each in optimizer.all]
    size, steps = settings["train.batch_size"], []
    for step in range(settings["train.steps"]):
        batch = [samples[(step * size + index) % len(samples)] for index in range(size)]
        batch = [each for pack in batch for each in (pack if isinstance(pack, list) else [pack])]
        if reference:
            figures = preference_scores(model, reference, batch, settings.get("dpo.beta", 0.1))
            two_stacks = model.config.is_encoder_decoder
            batch = [side for pair in batch for side in sequences_of(pair, two_stacks)]
        losses, counts, _ = zip(*(score(model, sample) for sample in batch), strict=True)
        event = {"step": step + 1, "lr": schedulers[0].get_last_lr()[0], "tokens": sum(counts)}
        if reference:
            event |= {name: each.mean().item() for name, each in figures.items()}
        norm = torch.tensor(math.nan)
        balance, weight = settings.get("moe.balance"), settings.get("moe.coefficient", 0.001)
        if routers_of(model):
            load, auxiliary = route(model, batch)
            event["expert_load"] = {str(block): each.tolist() for block, each in load.items()}
        if balance == "sample":
            event["balance_loss"] = auxiliary.item()
        if event["tokens"]:
            loss = figures["loss"].mean() if reference else sum(losses) / event["tokens"]
            (loss + weight * auxiliary if balance == "sample" else loss).backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, option("clip_norm", 1.0) or math.inf)
        if norm.isfinite():
            optimizer.step()
            if balance == "bias":
                update_biases(model, load, weight)
            event |= {"loss": loss.item(), "grad_norm": norm.item()}
        else:
            event["skipped"] = True
        model.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        steps.append(event)
    return Training(steps, weights_of(model))


def assert_same_training(actual, expected, start, tolerance=TOLERANCE):
    """Every step's figures, and every parameter's update from `start`."""
    assert len(actual.steps) == len(expected.steps)
    for ours, theirs in zip(actual.steps, expected.steps, strict=True):
        assert ours.get("skipped", False) == theirs.get("skipped", False), ours
        keys = ["step", "tokens", "lr", *([] if ours.get("skipped") else ["loss", "grad_norm"])]
        keys += [key for key in ("balance_loss", "logps/chosen", "logps/rejected") if key in theirs]
        if tolerance == TOLERANCE or ours["step"] == 1:
            assert ours.get("expert_load") == theirs.get("expert_load")
        figures = {key: theirs[key] for key in keys}
        own = {key: ours[key] for key in keys}
        assert own == pytest.approx(figures, rel=tolerance), (own, figures)

    assert actual.weights.keys() == expected.weights.keys()
    wrong = {}
    for name, weight in expected.weights.items():
        if not weight.is_floating_point():
            assert torch.equal(actual.weights[name], weight), name
            continue
        finite = start[name].isfinite()
        assert torch.equal(actual.weights[name].isfinite(), finite), name
        update = (weight - start[name])[finite].norm()
        error = (actual.weights[name] - weight)[finite].norm()
        # Storing a weight rounds it, however exact its update is.
        is_written = update or name in expected.with_gradient
        rounding = torch.finfo(weight.dtype).eps * weight[finite].norm() if is_written else 0
        if error > tolerance * update + rounding:
            wrong[name] = float(error / update)
    assert not wrong, f"relative errors of the updates: {wrong}"
