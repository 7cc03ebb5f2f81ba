# @package _global_
defaults:
  - geo3k_grpo_qwen3vl_32b_megatron
  - _self_

about: Geometry3K with GRPO, Qwen3-VL-30B-A3B on Megatron. It aims at EasyR1's test accuracy, from 0.55 to 0.78. Start 32 ranks of 80 GB with torchrun, and set data.train and data.val to the output of data_prep.geo3k.
model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct
backend:
  tensor_parallel: 2
  pipeline_parallel: 2
  expert_parallel: 4
