# @package _global_
defaults:
  - override /model: qwen35_35b_a3b
  - override /env: vqa
  - override /algorithm: grpo

about: Visual questions with GRPO, Qwen3.5-35B-A3B with LoRA. Set data.train and data.val to the output of data_prep.vqa.
model:
  lora:
    rank: 32
trainer:
  total_steps: 1000
  groups_per_batch: 32
  checkpoint_interval: 200
  eval_interval: 200
optim:
  lr: 1e-5
sampling:
  max_new_tokens: 1024  # it thinks before it answers
eval:
  num_episodes: 1000
backend:
  gradient_checkpointing: true
