# MiniWoB++ in Chromium: env=agent, with a program that gets a web page. See docs/agents.md#miniwob.
defaults:
  - agent
  - _self_
_target_: vlm_rl.envs.miniwob.MiniWoBEnv
program: vlm_rl.envs.miniwob.agent.by_coordinates
tasks:  # each row's seed chooses one
  - click-button
  - click-checkboxes
  - click-collapsible-2
  - click-dialog-2
  - click-link
  - click-option
  - click-tab-2
  - enter-text
  - identify-shape
  - login-user
  - navigate-tree
  - read-table
max_steps: 8  # actions in an episode; sampling.max_turns must not be lower
browsers: 8  # on each rank, however many episodes are open
