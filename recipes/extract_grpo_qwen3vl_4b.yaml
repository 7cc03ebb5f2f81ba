# @package _global_
defaults:
  - override /model: qwen3vl_4b
  - override /env: extract
  - override /algorithm: grpo

about: Read a document's fields into JSON with GRPO, Qwen3-VL-4B with LoRA. Set data.train and data.val to the output of data_prep.table --env extract.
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
  max_new_tokens: 512
eval:
  num_episodes: 1000
backend:
  gradient_checkpointing: true
