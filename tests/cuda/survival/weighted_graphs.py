"""Graphs of 10 to 10,000 nodes, drawn with replacement by a weighted sampler that favours the large ones."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
sizes = (10 + torch.empty(5000).log_normal_(4, 1)).clamp(max=2000).long()
sizes[torch.randperm(5000)[:6]] = 10_000
graphs = [(torch.zeros(n, 8), torch.randint(n, (2, 4 * n))) for n in sizes.tolist()]
weights = torch.where(sizes == 10_000, 150.0, 1.0)


def collate(items):
    offsets = torch.tensor([0] + [len(nodes) for nodes, _ in items]).cumsum(0)
    return torch.cat([nodes for nodes, _ in items]), torch.cat(
        [e + o for (_, e), o in zip(items, offsets, strict=False)], 1
    )


loader = DataLoader(graphs, args.batch_size, sampler=WeightedRandomSampler(weights, 5000), collate_fn=collate)
encode, message, head = nn.Linear(8, 256).cuda(), nn.Linear(256, 256).cuda(), nn.Linear(256, 1).cuda()
optimizer = torch.optim.Adam([*encode.parameters(), *message.parameters(), *head.parameters()])
for _epoch in range(8):
    for nodes, edges in loader:
        hidden, edges = encode(nodes.cuda()), edges.cuda()
        hidden = hidden.index_add(0, edges[1], message(hidden[edges[0]]).relu())
        loss = head(hidden).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print("done")
