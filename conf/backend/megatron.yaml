name: megatron
tensor_parallel: 1
pipeline_parallel: 1
expert_parallel: 1
