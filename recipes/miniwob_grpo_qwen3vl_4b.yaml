# @package _global_
defaults:
  - override /model: qwen3vl_4b
  - override /env: miniwob
  - override /algorithm: grpo

about: Twelve MiniWoB++ tasks by coordinates and keyboard with GRPO, Qwen3-VL-4B with LoRA. It needs no data.
model:
  lora:
    rank: 32
trainer:
  total_steps: 200
  groups_per_batch: 16
  checkpoint_interval: 50
  eval_interval: 50
optim:
  lr: 1e-5
sampling:
  max_new_tokens: 32
backend:
  gradient_checkpointing: true
