# @package _global_
defaults:
  - vqa_grpo_qwen3vl_4b
  - _self_
  - override /model: gemma3_4b

about: Visual questions with GRPO, Gemma 3 4B with LoRA. Set data.train and data.val to the output of data_prep.vqa.
