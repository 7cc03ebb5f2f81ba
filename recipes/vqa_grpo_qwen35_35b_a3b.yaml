# @package _global_
defaults:
  - vqa_grpo_qwen35_4b
  - _self_
  - override /model: qwen35_35b_a3b

about: Visual questions with GRPO, Qwen3.5-35B-A3B with LoRA. Set data.train and data.val to the output of data_prep.vqa.
