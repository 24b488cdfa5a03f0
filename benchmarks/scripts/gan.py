"""Two networks and two optimizers, with a gradient penalty on every 16th step and samples now and then."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()


def stack(layer, widths):
    parts = [[layer(a, b, 4, 2, 1), nn.GroupNorm(1, b), nn.LeakyReLU()] for a, b in zip(widths, widths[1:])]  # noqa: B905, RUF007
    return nn.Sequential(*[one for part in parts for one in part]).cuda()


generator = stack(nn.ConvTranspose2d, [100, 512, 512, 256, 128, 64, 3])
critic = stack(nn.Conv2d, [3, 64, 128, 256, 512, 512, 1])
for_generator, for_critic = (torch.optim.Adam(net.parameters()) for net in (generator, critic))
fixed = torch.randn(64, 100, 1, 1, device="cuda")
loader = DataLoader(TensorDataset(torch.zeros(1, 3, 64, 64).expand(12_000, -1, -1, -1)), args.batch_size, True)
step = 0
for _ in range(3):
    for (real,) in loader:
        real = real.cuda()
        fake = generator(torch.randn(len(real), 100, 1, 1, device="cuda"))
        loss = critic(fake.detach()).mean() - critic(real).mean()
        if step % 16 == 15:
            mixed = ((real + fake.detach()) / 2).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            loss = loss + slope.square().mean()
        for_critic.zero_grad()
        loss.backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        for_generator.step()
        if step % 50 == 0:
            with torch.no_grad():
                samples = generator(fixed).cpu()
        step += 1
