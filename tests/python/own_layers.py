"""A small model of one's own, and its training in plain torch. Scripts on ranks import it too."""

import torch
from torch import nn

import actorpp

SAMPLES = 24
GENERATOR = torch.Generator().manual_seed(0)
DATA = {"x": torch.randint(11, (SAMPLES, 5), generator=GENERATOR)}
DATA["y"] = (
    DATA["x"].roll(1, 1).masked_fill(torch.rand(SAMPLES, 5, generator=GENERATOR) < 0.3, -100)
)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)
        self.register_buffer("table", torch.linspace(0, 1, 8), persistent=False)

    def forward(self, x):
        return x + Doubled.apply(self.linear(self.norm(x)).tanh()) * self.table


class Join(nn.Linear):
    def forward(self, values):
        values["x"] = super().forward(values["x"] + values.pop("skip"))


def keep_skip(values):
    values["skip"] = values["x"]


def loss(values):
    return nn.functional.cross_entropy(values["x"].flatten(0, 1), values["y"].flatten())


MODEL = actorpp.Model(
    layers={
        "embed": lambda: nn.Embedding(11, 8),
        "skip": actorpp.Layer(forward=keep_skip),
        "first": Block,
        "second": Block,
        "join": lambda: Join(8, 8),
        "head": lambda: nn.Linear(8, 11, bias=False),
    },
    loss=loss,
    count=lambda batch: (batch["y"] != -100).sum(),
    correct=lambda values: (values["x"].argmax(-1) == values["y"]).sum(),
    tied={"head.weight": "embed.weight"},
)


class Plain(nn.Module):
    def __init__(self, runtime):
        super().__init__()
        self.embed, self.first, self.second = nn.Embedding(11, 8), Block(), Block()
        self.join = nn.Linear(8, 8)
        self.load_state_dict({name: runtime.parameter(name) for name in self.state_dict()})

    def forward(self, x):
        skip = self.embed(x)
        return self.join(self.second(self.first(skip)) + skip) @ self.embed.weight.T


def assert_trains_as_torch(runtime, make_optimizer, steps=3, size=8):
    """On DATA in its order, from where the runtime is now."""
    plain = Plain(runtime)
    start = {name: each.detach().clone() for name, each in plain.named_parameters()}
    optimizer = make_optimizer(plain.parameters())
    for step in range(steps):
        batch = {name: each[step * size : (step + 1) * size] for name, each in DATA.items()}
        expected = loss(batch | {"x": plain(batch["x"])})
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        torch.testing.assert_close(runtime.step().loss, expected.item(), rtol=1e-5, atol=0)
    for name, theirs in plain.named_parameters():
        update = (theirs - start[name]).norm()
        assert (runtime.parameter(name) - theirs).norm() <= 1e-4 * update, name
        assert update > 0, name


def topology(device="cpu", **tables):
    usual = {"data": {"shuffle": False}, "train": {"batch_size": 8}, "optimizer": {"clip_norm": 0}}
    usual["pipeline"] = {"device": device}
    return {name: usual.get(name, {}) | tables.get(name, {}) for name in {*usual, *tables}}
