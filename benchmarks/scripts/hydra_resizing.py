"""A Hydra app whose images grow from epoch to epoch, read by loader workers."""

import hydra
import torch
from hydra.core.config_store import ConfigStore
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    side = 32

    def __len__(self):
        return 2500

    def __getitem__(self, index):
        return torch.zeros(3, self.side, self.side), index % 10


@hydra.main(config_name="config", version_base=None)
def main(config):
    middle = [layer for _ in range(5) for layer in (nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU())]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))
    model, images = nn.Sequential(nn.Conv2d(3, 48, 3), *middle, *head).to("cuda"), Images()
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(config.epochs):
        images.side = 32 + 8 * epoch
        for x, y in DataLoader(images, config.batch_size, shuffle=True, num_workers=1):
            loss = nn.functional.cross_entropy(model(x.to("cuda")), y.to("cuda"))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


ConfigStore.instance().store("config", {"batch_size": 32, "epochs": 7})
if __name__ == "__main__":
    main()
