# @package _global_
defaults:
  - vqa_grpo_qwen3vl_4b
  - _self_
  - override /model: internvl3_2b

about: Visual questions with GRPO, InternVL3-2B with LoRA. Set data.train and data.val to the output of data_prep.vqa.
