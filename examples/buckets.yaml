# Reads a dataset from one bucket and writes checkpoints to another, which outlives the cluster.
#   sky-ext launch examples/buckets.yaml --env DATA=s3://my-data/train --env RUNS=my-runs \
#     --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
# For another S3-compatible store, add --env AWS_ENDPOINT_URL=https://HOST. See docs/buckets.md.
name: buckets

resources:
  accelerators: L4:1
  autostop:
    idle_minutes: 5
    down: true

envs:
  DATA: null
  RUNS: null

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

file_mounts:
  ~/data:
    source: $DATA
    mode: COPY
  ~/checkpoints:
    name: $RUNS # made if it is missing
    store: s3
    mode: MOUNT

run: |
  ls -R ~/data | head
  du -shL ~/data > ~/checkpoints/$SKYPILOT_TASK_ID.txt
