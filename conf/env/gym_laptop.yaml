# Three rooms, in each of which a sign's colour tells the door to take. The model is not told the rule.
defaults:
  - gym
  - _self_

id: vlm_rl/Doors-v0
expert: vlm_rl.envs.gym.doors.way_out
invalid_reward: 0.0
