# Fine-tune a model, and keep its checkpoints in a bucket.
name: finetune
num_nodes: 2

resources:
  infra: runpod/NO
  accelerators: {H100:8, A100-80GB:8}
  cpus: 16+
  memory: 64+
  disk_size: 1500
  use_spot: false
  image_id: docker:pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
  ports: [6006, 8000-8002]
  min_cuda: 12.4
  max_hourly_cost: 48.5
  max_cost: 1200
  max_duration: 12h
  autostop:
    idle_minutes: 10
    down: true
  labels:
    team: Málaga

workdir: .

envs:
  PYTHON: 3.10
  SHARD: 010
  RESUME: no
  RATE: 1e-4
  SINCE: 2026-03-04
  BUCKET: checkpoints
  EXTRA: ""

secrets:
  HF_TOKEN: null

file_mounts:
  /data: s3://datasets/c4
  /out:
    name: ${BUCKET}
    store: r2
    mode: MOUNT_CACHED

setup: |
  uv venv --python "$PYTHON"
  cat > note.txt <<END
  première étape
  END

run: |
  torchrun --nnodes "$SKYPILOT_NUM_NODES" \
    train.py --lr "$RATE"
