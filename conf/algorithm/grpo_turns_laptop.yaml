# Each turn gets its own credit. Episodes of several turns are long, so groups are small.
defaults:
  - grpo_laptop
  - _self_

advantage: turn_norm
group_size: 4
