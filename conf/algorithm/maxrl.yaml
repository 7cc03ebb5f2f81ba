# GRPO, with each advantage divided by the group's mean reward. Rare successes count for more, so use large groups.
name: maxrl
advantage: maxrl
policy_loss: clip
normalizer: token
kl_in: loss
group_size: 16
clip_epsilon: 0.2
