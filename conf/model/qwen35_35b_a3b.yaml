path: Qwen/Qwen3.5-35B-A3B
max_pixels: 1048576
