# @package _global_
defaults:
  - extract_grpo_qwen3vl_4b
  - _self_
  - override /model: qwen3vl_8b

about: Read a document's fields into JSON with GRPO, Qwen3-VL-8B in 4 bits with LoRA, on one 16 GB GPU. It needs the bitsandbytes extra. Set data.train and data.val to the output of data_prep.table --env extract.
model:
  quantization: nf4
  vision_cache_mb: 256
  lora:
    rank: 16
algorithm:
  group_size: 8
trainer:
  total_steps: 200
  groups_per_batch: 4
  checkpoint_interval: 50
  eval_interval: 50
optim:
  lr: 2e-5
rollout:
  kv_cache_mb: 2560
eval:
  num_episodes: 200
