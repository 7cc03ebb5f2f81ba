# @package _global_
defaults:
  - geo3k_grpo_qwen25vl_7b
  - _self_
  - override /model: qwen3vl_4b

about: Geometry3K with GRPO, Qwen3-VL-4B on 8 GPUs. EasyR1 publishes no result for this model; the nearest is Qwen2.5-VL-3B's test accuracy, from 0.24 to 0.38. Set data.train and data.val to the output of data_prep.geo3k.
