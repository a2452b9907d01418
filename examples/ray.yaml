# A Ray head and workers. Ray stays up after the job, for `sky-ext exec` to use.
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 16)
#   sky-ext launch examples/ray.yaml --secret RAY_AUTH_TOKEN
name: ray
num_nodes: 2

resources:
  cpus: 4+

workdir: examples/ray

envs:
  RAY_AUTH_MODE: token

secrets:
  RAY_AUTH_TOKEN: null

setup: |
  command -v ray >/dev/null || pip install ray

run: |
  set -e
  head=$(echo "$SKYPILOT_NODE_IPS" | head -n 1)
  own=$(echo "$SKYPILOT_NODE_IPS" | sed -n "$((SKYPILOT_NODE_RANK + 1))p")
  start="ray start --node-ip-address $own --disable-usage-stats"
  ray stop --force >/dev/null
  if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
    $start --head --port 6379 --include-dashboard false
    python3 count.py "$head:6379" "$SKYPILOT_NUM_NODES"
  else
    until $start --address "$head:6379"; do sleep 2; done
  fi
