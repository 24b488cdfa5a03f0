"""Find a plan for a global batch of 1024, and train with it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit

model = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters())
dataset = TensorDataset(torch.randn(4096, 32), torch.randint(10, (4096,)))


def step(model, batch):
    features, labels = batch
    return nn.functional.cross_entropy(model(features), labels)


result = batchfit.find_batch_size(model, dataset, step, optimizer, target_batch_size=1024)
print(result)

model.to(result.device)
accumulator = batchfit.Accumulator(model, result.plan.micro_batch_size)
for batch in DataLoader(dataset, result.plan.effective_batch_size, shuffle=True):
    optimizer.zero_grad()
    loss = accumulator.backward(step, batch)
    optimizer.step()
print(f"loss {loss:.3f}")
