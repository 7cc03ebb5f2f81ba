# @package _global_
defaults:
  - override /env: classify
  - override /data: classify_drawn
  - override /algorithm: maxrl_laptop

about: Name what a photo shows, by RL alone with MaxRL, sized for a laptop. The full-size recipe is classify_grpo_qwen3vl_4b.
trainer:
  total_steps: 96
  groups_per_batch: 8
optim:
  lr: 1.5e-5
  schedule: linear
  warmup_steps: 3
sampling:
  max_new_tokens: 8  # a run with a longer label is refused, and says what to set
