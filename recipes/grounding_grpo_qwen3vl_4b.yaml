# @package _global_
defaults:
  - override /model: qwen3vl_4b
  - override /env: grounding
  - override /algorithm: grpo

about: Boxes around objects with GRPO, Qwen3-VL-4B with LoRA. Set data.train and data.val to the output of data_prep.grounding.
env:
  rewards:  # F1 alone gives nothing for a box that is nearly right
    f1:
      weight: 0.5
    iou:
      weight: 0.5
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
  max_new_tokens: 1024  # a box takes about 30
eval:
  num_episodes: 1000
backend:
  gradient_checkpointing: true
