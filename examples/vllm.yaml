# A chat model behind OpenAI's API. It scales with the requests in flight, down to zero.
#   sky-ext serve up examples/vllm.yaml
#   sky-ext serve status chat --endpoint    # with /v1 added, the client's base_url
#   sky-ext serve token chat                # the client's api_key
#   sky-ext serve down chat
name: chat

resources:
  accelerators: 24GB+
  min_cuda: 13

envs:
  MODEL: Qwen/Qwen2.5-7B-Instruct

setup: |
  uv venv --allow-existing --python 3.12 ~/vllm
  uv pip install --python ~/vllm vllm

run: |
  . ~/vllm/bin/activate
  exec vllm serve "$MODEL" --host 127.0.0.1 --port "$SKY_EXT_SERVE_PORT" --max-model-len 8192

service:
  ports: 8000
  readiness_probe: /health
  replica_policy:
    min_replicas: 0
    max_replicas: 3
    target_in_flight_per_replica: 16
    max_hourly_cost: 3
