# Training on spot machines that loses nothing to a preemption: it checkpoints to a bucket, and
# resumes from there on the next machine, on any cloud. The model arrives as ./runs/model.pt.
#   sky-ext jobs launch examples/resumable.yaml --env CHECKPOINTS=my-checkpoints \
#     --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
name: resumable

resources:
  accelerators: {T4:1, L4:1}
  any_of: [{use_spot: true}, {use_spot: false}]

workdir: examples/resumable

envs:
  CHECKPOINTS: null
  STEPS: 12000

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

file_mounts:
  ~/checkpoints:
    name: $CHECKPOINTS # made if it is missing
    store: s3
    mode: MOUNT

setup: |
  python3 -c 'import torch' 2>/dev/null || pip install torch numpy

# The task id is the same in every attempt.
run: python3 train.py --steps "$STEPS" --checkpoints ~/checkpoints/"$SKYPILOT_TASK_ID"

results:
  model.pt: ./runs
