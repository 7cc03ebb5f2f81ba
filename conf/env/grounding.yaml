# Boxes around what the prompt asks for. See docs/tasks.md.
_target_: vlm_rl.envs.grounding.GroundingEnv
instruction: "Answer in JSON, as {form}. If there is none, answer []."
coordinates: auto  # the model's own; or thousandths, thousandths_yx, pixels
points: false
rewards:
  f1:
    _target_: vlm_rl.envs.grounding.rewards.f1
    weight: 1.0
    threshold: 0.5
    match_labels: true
  iou:
    _target_: vlm_rl.envs.grounding.rewards.iou
    weight: 0.0
    match_labels: true
  point_in_box:
    _target_: vlm_rl.envs.grounding.rewards.point_in_box
    weight: 0.0
    match_labels: true
