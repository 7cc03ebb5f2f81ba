# @package _global_
defaults:
  - override /env: classify
  - override /data: classify_drawn
  - override /algorithm: grpo_laptop

about: Name what a photo shows, with a warm start and then GRPO, sized for a laptop.
trainer:
  total_steps: 80
  sft_steps: 40
  groups_per_batch: 8
optim:
  lr: 2e-5
  schedule: linear
  warmup_steps: 3
sampling:
  max_new_tokens: 12
