# @package _global_
defaults:
  - override /env: geospot_laptop
  - override /data: geospot_markers_drawn
  - override /curriculum: geospot_laptop
  - override /algorithm: ppo_laptop

about: GeoSpot with PPO alone, sized for a laptop. Its full-size sibling is geospot_ppo_qwen3vl_4b.
trainer:
  total_steps: 32
  groups_per_batch: 4
optim:
  lr: 1.5e-5
  schedule: linear
  warmup_steps: 4  # the first stages pay nothing for coordinates, and must not train them away
sampling:
  max_new_tokens: 40
