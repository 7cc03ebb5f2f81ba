# @package _global_
defaults:
  - override /model: qwen3vl_4b
  - override /env: geospot
  - override /curriculum: geospot
  - override /algorithm: ppo

about: GeoSpot with PPO on OSV-5M, Qwen3-VL-4B on 2 GPUs of 80 GB. Set data.train and data.val to the output of data_prep.osv5m.
nproc: 2
trainer:
  total_steps: 10000
  groups_per_batch: 8
  checkpoint_interval: 1000
  eval_interval: 1000
optim:
  lr: 5e-7
sampling:
  max_new_tokens: 128
eval:
  num_episodes: 1000
backend:
  gradient_checkpointing: true
