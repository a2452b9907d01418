# An ordinary Hugging Face Trainer script on spot machines. After a preemption, the next machine, on
# any cloud, finds the folder `ckpt` as it was last saved. The model arrives as ./runs/model.
#   sky-ext jobs launch examples/resumable.yaml
name: resumable

resources:
  accelerators: {T4:1, L4:1, L40S:1}
  any_of: [{use_spot: true}, {use_spot: false}]

workdir: examples/resumable

setup: |
  python3 -c 'import accelerate, transformers' 2>/dev/null || pip install 'transformers[torch]'

run: python3 train.py

checkpoints: ckpt

results:
  model: ./runs
