# @package _global_
defaults:
  - geospot_ppo_qwen3vl_4b
  - _self_
  - override /model: qwen2vl_7b
  - override /rollout: sglang

about: GeoSpot with PPO on OSV-5M, Qwen2-VL-7B on 4 GPUs. Set data.train and data.val to the output of data_prep.osv5m.
nproc: 4
