# @package _global_
# The settings of EasyR1's run on this data.
defaults:
  - override /model: qwen25vl_7b
  - override /env: geo3k
  - override /algorithm: grpo_easyr1
  - override /rollout: sglang_long_replies

about: Geometry3K with GRPO, Qwen2.5-VL-7B on 8 GPUs. It aims at EasyR1's test accuracy, from 0.37 to 0.48. Set data.train and data.val to the output of data_prep.geo3k.
nproc: 8
model:
  freeze_vision: false
  min_pixels: 262144
trainer:
  total_steps: 60  # 15 epochs of 2,101 problems, and 240 optimiser steps
  groups_per_batch: 512
  checkpoint_interval: 20
  eval_interval: 5
optim:
  lr: 1e-6
  weight_decay: 0.01
sampling:
  max_new_tokens: 2048
  max_episode_tokens: 4096
eval:
  temperature: 0.6
backend:
  max_tokens_per_pack: 16384
  gradient_checkpointing: true
