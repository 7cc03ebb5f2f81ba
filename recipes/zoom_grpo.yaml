# @package _global_
defaults:
  - override /env: zoom_laptop
  - override /data: zoom_drawn
  - override /algorithm: grpo_laptop

about: Zooming in over two turns with GRPO after a supervised warm start, sized for a laptop. The full-size recipe is zoom_grpo_qwen3vl_4b.
trainer:
  total_steps: 18
  groups_per_batch: 4
  sft_steps: ${warm_start:10,${trainer.total_steps}}  # the model asks for no crop unaided
optim:
  lr: 1e-5
sampling:
  max_new_tokens: 10
