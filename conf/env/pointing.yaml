# A point inside each thing that the prompt asks for. See docs/tasks.md.
_target_: vlm_rl.envs.grounding.GroundingEnv
instruction: "Answer in JSON, as {form}. If there is none, answer []."
coordinates: auto
points: true
rewards:
  point_in_box:
    _target_: vlm_rl.envs.grounding.rewards.point_in_box
    weight: 1.0
    match_labels: true
