# Transcribe the text in an image. See docs/tasks.md.
_target_: vlm_rl.envs.ocr.OcrEnv
instruction: Answer with the text alone.
rewards:
  similarity:
    _target_: vlm_rl.envs.ocr.rewards.similarity
    weight: 1.0
