"""Your own layers on a pipeline: `mpirun -n 4 python regression.py`, or without mpirun."""

import torch
from torch import nn

import actorpp

x = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
dataset = torch.utils.data.TensorDataset(x, x.square().mean(1, keepdim=True))
model = actorpp.Model(
    layers={
        "hidden": lambda: nn.Sequential(nn.Linear(8, 64), nn.Tanh()),
        "output": lambda: nn.Linear(64, 1),
    },
    loss=lambda values: nn.functional.mse_loss(values["x"], values["y"]),
)
topology = {"pipeline": {"stages": 2}, "optimizer": {"lr": 0.02}}
with actorpp.Runtime(topology, model, dataset, optimizer=torch.optim.Adam) as runtime:
    losses = [runtime.step().loss for _ in range(200)]
    if runtime.rank() == 0:
        print(f"loss {losses[0]:.2f} to {losses[-1]:.2f}, on {runtime.ranks()} ranks")
