"""Makes a transformers model round as a precision does, to tell how much error to expect."""

import torch
from transformers.pytorch_utils import Conv1D


def rounded(x, dtype):
    if dtype == torch.bfloat16:
        return x.to(dtype).float()
    scale = x.abs().max().clamp_min(1e-30) / torch.finfo(dtype).max
    return (x / scale).to(dtype).float() * scale


def round_operands(module, forward, backward):
    def on_input(_, arguments):
        x = arguments[0]
        return x + (rounded(x.detach(), forward) - x.detach())

    def on_output(_, arguments, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: rounded(gradient, backward))

    module.weight.data = rounded(module.weight.data, forward)
    module.register_forward_pre_hook(on_input)
    module.register_forward_hook(on_output)


def with_rounding(model, fp8):
    """Its weights are rounded once, so it is a model of the first update only."""
    for parameter in model.parameters():
        parameter.data = rounded(parameter.data, torch.bfloat16)
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | Conv1D):
            continue
        if fp8 and "lm_head" not in name and "lora_" not in name:
            round_operands(module, torch.float8_e4m3fn, torch.float8_e5m2)
        else:
            round_operands(module, torch.bfloat16, torch.bfloat16)
    return model
