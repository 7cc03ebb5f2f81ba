# @package _global_
defaults:
  - override /model: qwen3vl_4b  # for its image size
  - override /env: geo3k
  - override /algorithm: grpo
  - override /backend: megatron
  - override /rollout: sglang

about: Geometry3K with GRPO, Qwen3-VL-32B on Megatron. Start 32 ranks of 80 GB with torchrun, and set data.train and data.val to the output of data_prep.geo3k.
model:
  path: Qwen/Qwen3-VL-32B-Instruct
trainer:
  total_steps: 60
  groups_per_batch: 512
  checkpoint_interval: 20
  eval_interval: 5
optim:
  lr: 1e-6
sampling:
  max_new_tokens: 2048
backend:
  tensor_parallel: 4
  pipeline_parallel: 4
  max_tokens_per_pack: 8192
  gradient_checkpointing: true
rollout:
  tensor_parallel: 4
  placement: shared
