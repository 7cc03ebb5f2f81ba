path: Qwen/Qwen3.5-4B
max_pixels: 1048576
