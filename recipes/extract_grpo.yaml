# @package _global_
defaults:
  - override /env: extract_laptop
  - override /data: extract_drawn
  - override /algorithm: grpo_laptop

about: Read a document's fields into JSON, with a warm start and then GRPO, sized for a laptop. The full-size recipe is extract_grpo_qwen3vl_4b.
model:
  max_pixels: 1048576  # five tiles, for small print
trainer:
  total_steps: 28
  sft_steps: ${warm_start:12,${trainer.total_steps}}  # the untrained model invents keys of its own
  groups_per_batch: 4
optim:
  lr: 6e-6
  sft_lr: 2.5e-5
  warmup_steps: 2
sampling:
  max_new_tokens: 80
