# @package _global_
defaults:
  - override /model: smolvlm2_256m
  - override /env: vqa
  - override /data: video_drawn
  - override /algorithm: grpo_laptop

about: Questions about the order of a clip with GRPO, sized for a laptop. The full-size recipe is video_grpo_qwen3vl_4b.
trainer:
  total_steps: 30
  groups_per_batch: 4
optim:
  lr: 1e-5
  schedule: linear
sampling:
  max_new_tokens: 6
