# Say where a photo was taken. See docs/tasks.md.
_target_: vlm_rl.envs.geospot.GeoSpotEnv
near_miss: 0.5  # the most that a wrong but nearby name earns; 0 gives plain matching
prompt: null  # null: built from the stage's fields; row: the row's own; or your text, where {fields} lists them
rewards:
  location:
    _target_: vlm_rl.envs.geospot.reward.location_reward
    weight: 1.0
  format:
    _target_: vlm_rl.envs.geospot.reward.format_reward
    weight: 0.0
    train_only: true
