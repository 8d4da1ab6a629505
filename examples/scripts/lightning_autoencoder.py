"""An autoencoder in Lightning, on generated data."""

import argparse

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))
        self.decoder = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 64))

    def training_step(self, batch):
        return F.mse_loss(self.decoder(self.encoder(batch)), batch)

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.decoder(self.encoder(batch)), batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args()

    lightning.seed_everything(0)
    data = torch.randn(1152, 8) @ torch.randn(8, 64)
    trainer = lightning.Trainer(max_epochs=args.epochs, devices=1)
    trainer.fit(
        Autoencoder(), DataLoader(data[:1024], 32, shuffle=True), DataLoader(data[1024:], 32)
    )
