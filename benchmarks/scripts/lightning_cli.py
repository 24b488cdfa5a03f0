"""LightningCLI, with a callback that decodes the batch at high resolution on every 120th step."""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Autoencoder(lightning.LightningModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size
        middle = [layer for _ in range(4) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
        self.net = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *middle, nn.Conv2d(64, 3, 1))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[0])

    def validation_step(self, batch):
        self.log("loss", nn.functional.mse_loss(self.net(batch[0]), batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def loader(self, count, shuffle):
        return DataLoader(TensorDataset(torch.zeros(1, 3, 48, 48).expand(count, -1, -1, -1)), self.batch_size, shuffle)

    def train_dataloader(self):
        return self.loader(12_000, True)

    def val_dataloader(self):
        return self.loader(1000, False)


class ImageLogger(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.global_step % 120 == 0:
            with torch.no_grad():
                module.net(nn.functional.interpolate(batch[0], scale_factor=3)).cpu()


LightningCLI(Autoencoder, trainer_defaults={"max_epochs": 4, "callbacks": [ImageLogger()], "devices": 1})
