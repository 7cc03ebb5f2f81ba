# A Gymnasium env whose rendered frames the model sees. See docs/agents.md.
defaults:
  - /data@default_data: starts
  - _self_
_target_: vlm_rl.envs.gym.GymEnv
id: null  # such as FrozenLake-v1, or FILE.py:CLASS
options: {}  # for the env's constructor: +env.options.is_slippery=false
actions: null  # names for discrete actions, in order
instruction: ""  # the rules, if the model should be told them
invalid_reward: null  # for a reply that is no action; null: the game's worst reward for a move, and at most -1
expert: null  # FILE.py:FUNCTION from the env to its best action, for a warm start
concurrency: 64  # games open at once on a rank
