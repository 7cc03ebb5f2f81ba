# @package _global_
defaults:
  - override /env: extract
  - override /data: extract_drawn
  - override /algorithm: grpo_laptop

about: Read a document's fields into JSON, with a warm start and then GRPO, sized for a laptop. Its full-size sibling is extract_grpo_qwen3vl_4b.
trainer:
  total_steps: 30
  sft_steps: ${warm_start:16,${trainer.total_steps}}  # the untrained model invents keys of its own
  groups_per_batch: 4
optim:
  lr: 2e-5
  schedule: linear
  warmup_steps: 3
sampling:
  max_new_tokens: 64
