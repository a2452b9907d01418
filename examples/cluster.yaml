# Two nodes on this machine, so it costs nothing. To rent GPUs for the same task:
#   sky-ext launch examples/cluster.yaml --infra runpod --gpus L4 --num-nodes 1
name: mycluster
num_nodes: 2

resources:
  infra: local

envs:
  GREETING: Hello

setup: |
  python3 --version

run: |
  echo "$GREETING from rank $SKYPILOT_NODE_RANK of $SKYPILOT_NUM_NODES"
