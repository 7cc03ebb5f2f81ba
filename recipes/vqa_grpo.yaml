# @package _global_
defaults:
  - override /env: vqa
  - override /data: vqa_drawn
  - override /algorithm: grpo_laptop

about: Visual questions with GRPO, sized for a laptop. The full-size recipe is vqa_grpo_qwen3vl_4b.
trainer:
  total_steps: 18
  groups_per_batch: 4
optim:
  lr: 5e-6
sampling:
  max_new_tokens: 6
