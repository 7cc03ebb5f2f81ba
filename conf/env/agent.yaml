# Your own agent program, which calls an OpenAI-compatible endpoint. See docs/agents.md.
defaults:
  - /data@default_data: starts
  - _self_
_target_: vlm_rl.envs.agent.AgentEnv
program: null  # FILE.py:FUNCTION, called as function(task, endpoint) once for each episode
expert: null  # FILE.py:FUNCTION from a task to the ideal reply to each request, for a warm start
concurrency: 64  # programs that run at once on a rank
max_request_mb: 64  # the largest body of a request
rewards: {}  # for a program that returns an answer: +env.rewards.NAME._target_=FILE.py:FUNCTION
