# A running OpenEnv server. It needs the `openenv` extra. See docs/agents.md.
defaults:
  - /data@default_data: starts
  - _self_
_target_: vlm_rl.envs.openenv.OpenEnvEnv
url: null  # such as http://127.0.0.1:8000
options: {}  # for the server's reset, beside the row's seed: +env.options.level=2
fields: null  # the fields of an observation to show; null: all but metadata
action_field: null  # the reply is this field's value; null: a JSON object, unless the action has only one field
instruction: ""  # the rules, if the model should be told them
invalid_reward: -1.0  # for a reply that is not a valid action
concurrency: 8  # sessions open at once on a rank; a larger group still opens whole
