"""A ResNet with mixed precision, a one-cycle schedule, validation and checkpoints."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()


def images(count):
    return TensorDataset(torch.zeros(1, 3, 128, 128).expand(count, -1, -1, -1), torch.randint(100, (count,)))


train = DataLoader(images(8000), args.batch_size, shuffle=True, drop_last=True)
val = DataLoader(images(2000), args.batch_size)
model = resnet18(num_classes=100).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=3, steps_per_epoch=len(train))
scaler = torch.amp.GradScaler()
for epoch in range(3):
    model.train()
    for x, y in train:
        x, y = x.cuda(), y.cuda()
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    model.eval()
    with torch.no_grad():
        right = sum((model(x.cuda()).argmax(1) == y.cuda()).sum().item() for x, y in val)
    torch.save({"model": model.state_dict(), "epoch": epoch, "right": right}, "last.pt")
