# @package _global_
defaults:
  - override /env: nlvr2_laptop
  - override /data: nlvr2_either_drawn
  - override /algorithm: grpo_laptop

about: Statements about two images with GRPO, sized for a laptop. Its full-size sibling is nlvr2_grpo_qwen3vl_4b.
trainer:
  total_steps: 24
  groups_per_batch: 4
optim:
  lr: 1e-5
  schedule: linear
sampling:
  max_new_tokens: 4
