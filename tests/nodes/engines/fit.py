"""An ordinary PyTorch Lightning script, whose checkpoints and default logger share a folder."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    """It has no dropout, since Lightning does not restore the random number generator."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 640), nn.Tanh(), nn.Linear(640, 640), nn.Tanh(), nn.Linear(640, 1)
        )

    def on_train_start(self):
        print(f"starting from step {self.global_step}", flush=True)

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.layers(inputs), targets)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    lightning.seed_everything(0)
    inputs = torch.randn(400 * 128, 8)
    data = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=128)
    model = Regressor()
    trainer = lightning.Trainer(
        default_root_dir="ckpt",
        max_epochs=16,
        callbacks=[ModelCheckpoint("ckpt", save_last=True)],
        enable_progress_bar=False,
    )
    trainer.fit(model, data, ckpt_path="last")
    Path("model").mkdir(exist_ok=True)
    save_file(model.state_dict(), "model/model.safetensors")
