# @package _global_
defaults:
  - override /env: miniwob
  - override /data: starts_laptop
  - override /algorithm: grpo_laptop

about: Click the link that a MiniWoB++ page asks for, by RL alone with GRPO, sized for a laptop. Its full-size sibling is miniwob_grpo_qwen3vl_4b.
env:
  program: vlm_rl.envs.miniwob.agent.by_text
  tasks: [click-link]
  max_steps: 1
  browsers: 1
trainer:
  total_steps: 32
  groups_per_batch: 8
optim:
  lr: 1.5e-5
  schedule: linear
  warmup_steps: 3
sampling:
  max_new_tokens: 8
