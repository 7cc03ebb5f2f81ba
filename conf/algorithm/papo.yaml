# GRPO that also pushes the policy away from what it would say with 60% of each image blacked out.
name: papo
group_size: 5
clip_epsilon: 0.2
clip_epsilon_high: 0.3
dual_clip: 3
kl_coef: 0.01
