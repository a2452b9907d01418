# The smallest service: Python's file server, behind a token.
#   sky-ext serve up examples/service.yaml
#   sky-ext serve down web
name: web

resources:
  infra: local

run: |
  echo "Hello from replica $SKYPILOT_SERVE_REPLICA_ID" > index.html
  exec python3 -m http.server "$SKY_EXT_SERVE_PORT" --bind 127.0.0.1

service:
  ports: 8000
  readiness_probe: {path: /, endpoint_probe_interval_seconds: 2}
  min_ready_seconds: 2   # An update keeps the old version until the new one has stayed up this long.
