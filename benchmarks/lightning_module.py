"""A workload as a LightningModule."""

import lightning
import torch

from benchmarks.runs import Counter


class Module(lightning.LightningModule):
    def __init__(self, workload, batch_size):
        super().__init__()
        self.workload, self.batch_size = workload, batch_size
        self.model = workload.model()

    def training_step(self, batch):
        Counter.add(batch)
        return self.workload.step(self.model, batch)

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        optimizer = self.workload.optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])
        if not (steps := self.workload.one_cycle_steps):
            return optimizer
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, cycle_momentum=False)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    def train_dataloader(self):
        return self.workload.loader(self.batch_size)

    def val_dataloader(self):
        return self.workload.val_loader(self.batch_size) or []
