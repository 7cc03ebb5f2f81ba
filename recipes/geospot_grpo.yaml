# @package _global_
defaults:
  - override /env: geospot_laptop
  - override /data: geospot_markers_drawn
  - override /curriculum: geospot_laptop
  - override /algorithm: grpo_laptop

about: GeoSpot with GRPO, sized for a laptop. The full-size recipe is geospot_ppo_qwen3vl_4b.
trainer:
  total_steps: 16
  sft_steps: ${warm_start:8,${trainer.total_steps}}  # teaches the form of an answer
  groups_per_batch: 4
optim:
  lr: 2e-5
  schedule: linear
sampling:
  max_new_tokens: 48
