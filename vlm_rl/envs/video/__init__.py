"""Drawn clips for `video_grpo`. Any env can be given video, and this set uses `env=vqa`."""
