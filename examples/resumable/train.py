"""Fits a small network, and can be ended at any moment without changing the weights that it finds.

That takes three things: the checkpoint has the optimizer too, each step's randomness comes from the
step's number, and a checkpoint appears whole or not at all. The weights are the same to the last
bit only if all attempts run on the same kind of processor.
"""

import argparse
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn

CHECKPOINT_STEPS = 1000


def save(folder: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / "draft")
    (folder / "draft").replace(folder / "latest.pt")
    print(f"saved step {step}", flush=True)


def restore(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    if not (folder / "latest.pt").exists():
        return 0
    state = torch.load(folder / "latest.pt", map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--checkpoints", type=Path, required=True)
    arguments = parser.parse_args()
    # Some clouds warn before they take the machine. Others do not, hence the regular checkpoints.
    warned = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: warned.set())

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # the order of a sum would depend on the number of cores
    torch.manual_seed(0)
    layers = nn.Linear(8, 128), nn.Tanh(), nn.Dropout(0.1), nn.Linear(128, 1)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    done = restore(arguments.checkpoints, model, optimizer)
    print(f"starting after step {done}", flush=True)

    for step in range(done + 1, arguments.steps + 1):
        torch.manual_seed(step)
        inputs = torch.randn(256, 8, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True)).backward()
        optimizer.step()
        if (leaving := warned.is_set()) or step % CHECKPOINT_STEPS == 0:
            save(arguments.checkpoints, step, model, optimizer)
        if leaving:
            sys.exit("told to stop")
    torch.save(model.cpu().state_dict(), "model.pt")


if __name__ == "__main__":
    main()
