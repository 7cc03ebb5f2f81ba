# The teacher grades every token that the policy samples. algorithm.advantage=group_norm adds the reward.
name: distill
advantage: zero
policy_loss: distill
normalizer: token
kl_in: loss
group_size: 4
clip_epsilon: 0.2
teacher: null
teacher_gamma: 0.9
