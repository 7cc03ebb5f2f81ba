# @package _global_
defaults:
  - override /env: geo3k
  - override /data: geo3k_drawn
  - override /algorithm: grpo_laptop

about: Geometry problems with GRPO after a supervised warm start, sized for a laptop. The full-size recipe is geo3k_grpo_qwen25vl_7b.
trainer:
  total_steps: 16
  groups_per_batch: 4
  sft_steps: ${warm_start:8,${trainer.total_steps}}  # the model boxes no answer unaided
optim:
  lr: 1e-5
sampling:
  max_new_tokens: 24
