# From the root of the repository:
#   sky jobs launch examples/gsm8k/sky.yaml --env MIRROR=s3://my-bucket/runs/gsm8k \
#     --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
name: rftkit-gsm8k

workdir: .

resources:
  accelerators: {L4: 1, A10G: 1, L40S: 1, A100: 1}
  memory: 30+
  disk_size: 128
  use_spot: true

envs:
  MIRROR: null
  CONFIG: examples/gsm8k

secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

# vLLM pins its own torch and transformers, so it gets an environment of its own.
setup: |
  set -e
  pip install uv
  uv venv --allow-existing --python 3.12 ~/trainer
  uv pip install --python ~/trainer/bin/python --constraint constraints.txt ".[train,aws,datasets]"
  uv venv --allow-existing --python 3.12 ~/vllm
  uv pip install --python ~/vllm/bin/python vllm==0.36.0

# After a pre-emption this runs again on a new machine, where the empty run folder is filled
# from the mirror.
run: |
  export PATH="$HOME/trainer/bin:$HOME/vllm/bin:$PATH"
  rftkit train "$CONFIG" --run-dir "$HOME/run" --set "run.mirror=$MIRROR"
