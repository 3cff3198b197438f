"""Makes a transformers model round as a precision does, to tell how much error to expect."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from training import train, weights_of

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NEVER_IN_FP8 = ["lm_head", "lora_", "in_proj_a", "in_proj_b", "shared_expert_gate"]


def rounded(x, dtype):
    if dtype.itemsize == 2:
        return x.to(dtype).float()
    scale = x.abs().max().clamp_min(1e-30) / torch.finfo(dtype).max
    return (x / scale).to(dtype).float() * scale


def rounded_by_blocks(x, dtype, rows):
    def joined(band):
        return torch.cat([rounded_block(block) for block in band.split(128, 1)], 1)

    def rounded_block(block):
        largest = block.abs().amax(1 if rows == 1 else (0, 1), keepdim=True).clamp_min(1e-30)
        scale = (largest / torch.finfo(dtype).max).log2().ceil().exp2()
        return (block / scale).to(dtype).float() * scale

    return joined(x) if rows == 1 else torch.cat([joined(band) for band in x.split(rows)])


class BlockwiseProduct(torch.autograd.Function):
    """x @ weight.T. In each of the three products the blocks run along the sum."""

    @staticmethod
    def forward(context, x, weight, gradient_type):
        weight = rounded_by_blocks(weight, E4M3, 128)
        context.save_for_backward(x, weight)
        context.gradient_type = gradient_type
        return rounded_by_blocks(x, E4M3, 1) @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        across, down = (
            rounded_by_blocks(each, context.gradient_type, 1) for each in (gradient, gradient.T)
        )
        return across @ weight, down @ rounded_by_blocks(x.T, E4M3, 1).T, None


def multiply_by_blocks(module, gradient_type):
    def forward(x):
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        y = BlockwiseProduct.apply(x[0], weight, gradient_type)[None]
        return y if module.bias is None else y + module.bias

    module.forward = forward


def round_gradient(module, dtype, loss_scale=1):
    def on_output(_, arguments, output):
        if output.requires_grad:
            output.register_hook(lambda x: rounded(x * loss_scale, dtype) / loss_scale)

    module.register_forward_hook(on_output)


def straight_through(x, dtype):
    return x + (rounded(x.detach(), dtype) - x.detach())


def round_operands(module, dtype):
    def on_input(_, arguments):
        return (straight_through(arguments[0], dtype), *arguments[1:])

    module.weight.data = rounded(module.weight.data, dtype)
    module.register_forward_pre_hook(on_input)


def with_rounding(model, settings):
    """Its weights are rounded once, so it is a model of the first updates only."""
    precision = settings["train.precision"]
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    loss_scale = settings.get("train.loss_scale", 65536) if precision == "fp16" else 1
    gradient_type = E4M3 if settings.get("fp8.format") == "e4m3" else E5M2
    for parameter in model.parameters():
        parameter.data = rounded(parameter.data, dtype)
    for name, module in model.named_modules():
        # The delta rule reads and writes 16-bit tensors, which no linear rounds.
        if "linear_attn.in_proj" in name and isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, y: straight_through(y, dtype))
        if name.endswith("linear_attn.norm"):
            round_operands(module, dtype)
            round_gradient(module, dtype, loss_scale)
        if not isinstance(module, torch.nn.Linear | Conv1D):
            continue
        if precision != "fp8" or any(word in name for word in NEVER_IN_FP8):
            round_operands(module, dtype)
            round_gradient(module, dtype, loss_scale)
        elif settings.get("fp8.recipe") == "blockwise":
            multiply_by_blocks(module, gradient_type)
        else:
            round_operands(module, E4M3)
            round_gradient(module, gradient_type)
    return model


def check_within_rounding(oracle, workspace, model, settings, *, ranks=None, name="run"):
    """As `oracle.check`, for a few steps of SGD in bf16, fp16, or fp8 without a history.

    The unit of error is how far the rounding model's update is from the fp32 oracle's.
    """
    settings = oracle.settings(workspace, model, {"train.steps": 2} | settings)
    adapter = None
    if lora := {key: value for key, value in settings.items() if key.startswith("model.lora")}:
        still = lora | {"train.steps": 1, "optimizer.lr": 0, "pipeline.stages": 1}
        adapter = workspace.train(oracle.settings(workspace, model, still), name="start").model

    def reference(unsplit):
        start = weights_of(unsplit)
        training = train(unsplit, oracle.samples(model), settings)
        return training.steps, start, {key: training.weights[key] - start[key] for key in start}

    steps, start, exact = reference(oracle.load(model, adapter))
    rough = reference(with_rounding(oracle.load(model, adapter), settings))[2]
    run = workspace.train(settings, ranks=ranks, name=name)
    assert "since fp8 needs" not in run.outcome.stdout
    weights = oracle.weights(model, run.model)
    trained = [key for key in start if exact[key].any()]
    assert all(weights[key].equal(start[key]) for key in start.keys() - trained)

    def relative_errors(updates):
        return torch.stack([(updates[key] - exact[key]).norm() / sizes[key] for key in trained])

    # A key's bias has no gradient but rounding's, so it is judged by the size of that.
    sizes = {key: max(exact[key].norm(), rough[key].norm()) for key in trained}
    ours = relative_errors({key: weights[key] - start[key] for key in trained})
    expected = relative_errors(rough)
    typical = expected.median()
    assert 3 * typical < 1, "no update at all would pass"
    # The lower limit shows that the run really was in its precision.
    assert 0.5 < ours.median() / typical < 2
    ratios = dict(zip(trained, (ours / expected.clamp_min(typical)).tolist(), strict=True))
    beyond = {key: ratio for key, ratio in ratios.items() if not ratio < 3}
    assert not beyond, beyond
    # A norm can be off by as much as the gradient is allowed to be.
    for key, share in [("loss", 0.25), ("grad_norm", 2)]:
        found, wanted = ([step[key] for step in each] for each in (run.steps, steps))
        assert found == pytest.approx(wanted, rel=share * float(typical)), (key, found, wanted)
    return run
