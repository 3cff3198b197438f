"""A topology's [optimizer] and its groups, in torch.optim."""

import fnmatch
import re

import torch

IN_BLOCK = re.compile(r"\.(layers|h|block)\.\d+\.")


def our_name(name):
    return re.sub(r"^base_model\.model\.|\.default|\.modules_to_save", "", name)


class Optimizers:
    """Muon's for the blocks' matrices, if it is asked for, and one for the rest."""

    def __init__(self, model, option):
        lr, muon = option("lr", 3e-4), option("name", "adamw") == "muon"
        self.parameters, self.experts = [], []
        plain, matrices = [], []
        for name, parameter in model.named_parameters():
            globs = option("groups", [])
            group = next((g for g in globs if fnmatch.fnmatchcase(our_name(name), g["match"])), {})
            if not parameter.requires_grad_(
                parameter.requires_grad and not group.get("frozen")
            ).requires_grad:
                continue
            self.parameters.append(parameter)
            decays = parameter.dim() >= 2 or option("decay_vectors", False)
            decay = group.get("weight_decay", option("weight_decay", 0.0) if decays else 0.0)
            rates = {"lr": lr * group.get("lr_scale", 1), "weight_decay": decay}
            stacked = ".experts." in name
            is_matrix = IN_BLOCK.search(name) and parameter.dim() == (3 if stacked else 2)
            if not (muon and is_matrix and group.get("muon", True)):
                plain.append({"params": [parameter]} | rates)
            elif stacked:
                self.experts.append((parameter, [*parameter.detach()]))
                matrices.append({"params": self.experts[-1][1]} | rates)
            else:
                matrices.append({"params": [parameter]} | rates)

        # Its rate is the topology's own, for the schedule to report.
        plain.insert(0, {"params": [torch.zeros(1)]})
        if option("name", "adamw") == "sgd":
            self.all = [torch.optim.SGD(plain, lr, momentum=option("momentum", 0.0))]
        else:
            betas = tuple(option("betas", (0.9, 0.999)))
            self.all = [torch.optim.AdamW(plain, lr, betas, option("eps", 1e-8))]
        if matrices:
            momentum, rule = option("momentum", 0.95), option("adjust_lr", None)
            self.all.append(torch.optim.Muon(matrices, lr, momentum=momentum, adjust_lr_fn=rule))

    def step(self):
        for stack, matrices in self.experts:
            for matrix, gradient in zip(matrices, stack.grad, strict=True):
                matrix.grad = gradient
        for optimizer in self.all:
            optimizer.step()
