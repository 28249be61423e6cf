"""Validate a classifier with Lightning on two processes. Each row counts exactly once."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from gpumetrics.pytorch import ExactSampler, Metrics


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(8, 4)
        self.metrics = Metrics(["accuracy", "f1", "roc_auc", "log_loss"], from_logits=True)

    def validation_step(self, batch):
        features, labels = batch
        self.metrics.update(self.network(features), labels)
        self.log_dict(self.metrics)


torch.manual_seed(0)
model, rows = Classifier(), TensorDataset(torch.randn(1001, 8), torch.randint(4, (1001,)))

if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    (values,) = trainer.validate(model, DataLoader(rows, 100, sampler=ExactSampler(rows)))
