# Read a document's fields into a JSON object. See docs/tasks.md.
_target_: vlm_rl.envs.extract.ExtractEnv
instruction: Answer with one JSON object.  # {fields} in it lists env.fields
fields: null  # the keys to ask for and score; null: the question names them, and all are scored
rewards:
  f1:
    _target_: vlm_rl.envs.extract.rewards.f1
    weight: 1.0
  # Partial credit for fields that are nearly right. Evaluation leaves it out.
  similarity:
    _target_: vlm_rl.envs.extract.rewards.similarity
    weight: 0.0
    train_only: true
