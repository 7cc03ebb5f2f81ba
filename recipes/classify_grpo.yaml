# @package _global_
defaults:
  - override /env: classify
  - override /data: classify_drawn
  - override /curriculum: adaptive
  - override /algorithm: grpo_laptop

about: Name what a photo shows, with a warm start and then GRPO, sized for a laptop. The full-size recipe is classify_grpo_qwen3vl_4b.
trainer:
  total_steps: 140
  sft_steps: ${warm_start:40,${trainer.total_steps}}  # a label that is never sampled is never learned
  groups_per_batch: 8
optim:
  lr: 2e-5
  schedule: linear
  warmup_steps: 3
sampling:
  max_new_tokens: 12
