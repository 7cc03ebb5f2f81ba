# Name what an image shows. See docs/tasks.md.
_target_: vlm_rl.envs.classify.ClassifyEnv
instruction: Answer with its name alone.  # {labels} in it lists env.labels
labels: null  # null: those of the data
rewards:
  accuracy:
    _target_: vlm_rl.envs.classify.rewards.Accuracy
    weight: 1.0
