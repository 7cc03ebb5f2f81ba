# @package _global_
defaults:
  - vqa_grpo_qwen35_4b
  - _self_
  - override /model: qwen35_35b_a3b
  - override /rollout: vllm

about: Visual questions with GRPO, Qwen3.5-35B-A3B with LoRA, on four 80 GB GPUs with vLLM. Set data.train and data.val to the output of data_prep.vqa.
nproc: 4
sampling:
  max_episode_tokens: 16384
rollout:
  tensor_parallel: 4
