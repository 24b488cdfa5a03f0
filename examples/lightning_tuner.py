"""Lightning's Tuner, replaced by changing one import."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from batchfit.lightning import Tuner  # was: from lightning.pytorch.tuner import Tuner


class Classifier(lightning.LightningModule):
    def __init__(self, batch_size=32):
        super().__init__()
        self.batch_size = batch_size
        self.net = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 10))
        self.dataset = TensorDataset(torch.randn(4096, 32), torch.randint(10, (4096,)))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=self.batch_size, shuffle=True)


model = Classifier()
trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
tuner = Tuner(trainer)
tuner.scale_batch_size(model, mode="auto", target_batch_size=1024)
print(tuner.result)
trainer.fit(model)
print(f"loss {trainer.callback_metrics['loss']:.3f}")
