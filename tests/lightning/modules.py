import threading

import lightning
import torch
from torch.utils.data import DataLoader

from tests.support.small import classifier, labelled, loss


def make_module_class(package):
    class Module(package.LightningModule):
        """Above ``fits`` samples it asks the allocator for a terabyte. ``local`` keeps the search in this process."""

        def __init__(self, batch_size=2, fits=10**9, count=256, local=True):
            super().__init__()
            self.net, self.batch_size, self.fits, self.lr = classifier(), batch_size, fits, 0.01
            self.data, self.seen = labelled(count), []
            self.unsendable = threading.Lock() if local else None

        def run(self, stage, batch):
            self.seen.append((stage, len(batch[0])))
            if len(batch[0]) > self.fits:
                torch.empty(1 << 40)
            return loss(self.net, batch)

        def training_step(self, batch):
            return self.run("train", batch)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val_loss", self.run(f"val{dataloader_idx}", batch))

        def test_step(self, batch):
            self.run("test", batch)

        def predict_step(self, batch):
            return self.run("predict", batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

        def train_dataloader(self):
            return DataLoader(self.data, batch_size=self.batch_size, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.data, batch_size=self.batch_size)

        test_dataloader = predict_dataloader = val_dataloader

        def sizes(self, stage):
            return {size for name, size in self.seen if name == stage}

    return Module


Module = make_module_class(lightning.pytorch)


def trainer(*callbacks, package=lightning.pytorch, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})
