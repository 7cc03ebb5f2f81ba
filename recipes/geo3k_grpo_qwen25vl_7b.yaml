# @package _global_
defaults:
  - override /model: qwen25vl_7b
  - override /env: geo3k
  - override /algorithm: grpo
  - override /rollout: sglang

about: Geometry3K with GRPO, Qwen2.5-VL-7B on 8 GPUs. Set data.train and data.val to the output of data_prep.geo3k.
nproc: 8
trainer:
  total_steps: 60  # 15 epochs of 2,101 problems
  groups_per_batch: 512
  checkpoint_interval: 20
  eval_interval: 5
optim:
  lr: 1e-6
sampling:
  max_new_tokens: 2048
backend:
  max_tokens_per_pack: 16384
  gradient_checkpointing: true
