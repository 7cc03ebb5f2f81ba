path: Qwen/Qwen3-VL-8B-Instruct
default_max_pixels: {qwen2: 802816, qwen3: 1048576}  # 1,024 image tokens
