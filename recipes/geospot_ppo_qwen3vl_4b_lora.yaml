# @package _global_
defaults:
  - geospot_ppo_qwen3vl_4b
  - _self_

about: GeoSpot with PPO on OSV-5M, Qwen3-VL-4B with LoRA, for one 24 GB card. Set data.train and data.val to the output of data_prep.osv5m.
nproc: 1
model:
  lora:
    rank: 32
optim:
  lr: 5e-6  # adapters need about ten times the rate
