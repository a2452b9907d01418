"""Fits y = 1*x0 + 2*x1 + ..., where each process sees only its own feature.

A process alone could learn one weight. All of them come out right only if gradients are shared.
"""

import os
import socket

import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    elif interface := os.environ.get("NCCL_SOCKET_IFNAME"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    distributed.init_process_group("nccl" if has_gpu else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()

    inputs = torch.eye(size, device=device)[rank : rank + 1]
    targets = torch.full((1, 1), rank + 1.0, device=device)
    model = DistributedDataParallel(torch.nn.Linear(size, 1, bias=False).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * size)
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    weights = [round(weight, 2) for weight in model.module.weight[0].tolist()]
    print(f"process {rank} of {size} on {socket.gethostname()} learned {weights}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
