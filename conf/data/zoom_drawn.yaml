# Synthetic: four signs a picture, and a question about each. Every crop is one more image to encode.
train: drawn://zoom/train?rows=32
val: drawn://zoom/val?rows=24
