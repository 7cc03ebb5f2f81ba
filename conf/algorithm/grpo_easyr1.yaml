# GRPO as EasyR1's examples/config.yaml has it: 512 groups in mini-batches of 128.
name: grpo
group_size: 5
mini_batches: 4
normalizer: token
clip_epsilon: 0.2
clip_epsilon_high: 0.3
dual_clip: 3
kl_coef: 0.01
