# @package _global_
defaults:
  - override /env: caption
  - override /data: caption_drawn
  - override /algorithm: grpo_laptop

about: Captions with GRPO, sized for a laptop. The full-size recipe is caption_grpo_qwen3vl_4b.
trainer:
  total_steps: 14
  groups_per_batch: 4
optim:
  lr: 5e-6
sampling:
  max_new_tokens: 20
