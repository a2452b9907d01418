# A managed job: it is run again if its machine is lost, and its results come home.
#   sky-ext jobs launch examples/job.yaml
#   sky-ext jobs launch examples/job.yaml --infra vast --gpus L4 --use-spot
name: count

resources:
  infra: local
  max_cost: 1

run: |
  for step in 1 2 3; do
    echo "step $step" | tee -a steps.txt
  done

results:
  steps.txt: ./runs
