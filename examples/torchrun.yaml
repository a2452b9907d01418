# Data-parallel training with PyTorch: NCCL on GPUs, and gloo where there are none.
#   sky-ext launch examples/torchrun.yaml
name: torchrun
num_nodes: 2

resources:
  accelerators: H100:8

workdir: examples/torchrun

setup: |
  python3 -c 'import torch' 2>/dev/null || pip install torch numpy

run: |
  python3 -m torch.distributed.run \
    --nnodes "$SKYPILOT_NUM_NODES" \
    --node-rank "$SKYPILOT_NODE_RANK" \
    --nproc-per-node "$(python3 -c 'import torch; print(torch.cuda.device_count() or 1)')" \
    --master-addr "$(echo "$SKYPILOT_NODE_IPS" | head -n 1)" \
    --master-port 29500 \
    train.py
