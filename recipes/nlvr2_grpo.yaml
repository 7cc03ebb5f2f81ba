# @package _global_
defaults:
  - override /env: nlvr2_laptop
  - override /data: nlvr2_either_drawn
  - override /algorithm: grpo_laptop

about: Statements about two images with GRPO, sized for a laptop. The full-size recipe is nlvr2_grpo_qwen3vl_4b.
trainer:
  total_steps: 16
  groups_per_batch: 8
optim:
  lr: 3e-6
  schedule: linear
sampling:
  max_new_tokens: 4
