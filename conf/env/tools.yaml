# Questions that the model may answer with Python functions. See docs/agents.md.
_target_: vlm_rl.envs.tools.ToolsEnv
tools: {}  # +env.tools.NAME=FILE.py:FUNCTION, or +env.tools.zoom=zoom
instruction: When you know the answer, give it as a single word or phrase.
concurrency: 64  # episodes whose tools run at once, on threads
tool_timeout: 60  # seconds
max_result_characters: 4000
max_result_images: 16
rewards:
  accuracy:
    _target_: vlm_rl.envs.vqa.rewards.accuracy
    weight: 1.0
