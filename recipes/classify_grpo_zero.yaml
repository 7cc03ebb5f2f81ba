# @package _global_
defaults:
  - override /env: classify
  - override /data: classify_drawn
  - override /algorithm: maxrl_laptop

about: Name what a photo shows, by RL alone, sized for a laptop. It is classify_grpo with no warm start, and with MaxRL's advantage.
trainer:
  total_steps: 64
  groups_per_batch: 8
optim:
  lr: 1.5e-5
  schedule: linear
  warmup_steps: 3
sampling:
  max_new_tokens: 12
