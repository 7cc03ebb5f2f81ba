path: google/gemma-3-4b-it
max_pixels: null
