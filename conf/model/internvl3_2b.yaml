path: OpenGVLab/InternVL3-2B-hf
max_pixels: 1204224
