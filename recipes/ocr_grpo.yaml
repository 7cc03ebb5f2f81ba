# @package _global_
defaults:
  - override /env: ocr
  - override /data: ocr_drawn
  - override /algorithm: grpo_laptop

about: Transcribe text with GRPO, sized for a laptop. The full-size recipe is ocr_grpo_qwen3vl_4b.
trainer:
  total_steps: 16
  groups_per_batch: 4
optim:
  lr: 5e-6
sampling:
  max_new_tokens: 32
