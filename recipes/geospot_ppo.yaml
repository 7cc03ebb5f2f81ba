# @package _global_
defaults:
  - override /env: geospot_laptop
  - override /data: geospot_markers_drawn
  - override /algorithm: ppo_laptop

about: GeoSpot with PPO alone, sized for a laptop. The full-size recipe is geospot_ppo_qwen3vl_4b.
trainer:
  total_steps: 24
  groups_per_batch: 4
optim:
  lr: 1.5e-5
  schedule: linear
sampling:
  max_new_tokens: 40
