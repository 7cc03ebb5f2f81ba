# A few dozen steps are too few to trust the critic's estimates, so it serves as a baseline only.
defaults:
  - ppo
  - _self_

group_size: 8
on_truncation: zero  # or a reply that rambles on after the answer would earn as much as one that stops
ppo_epochs: 1
gamma: 1.0
gae_lambda: 1.0
entropy_coef: 0.0
normalizer: sequence  # by token, a rambling reply would outweigh a short one
advantage: gae_group  # or every reply to an easy image would be reinforced, the poor ones too
