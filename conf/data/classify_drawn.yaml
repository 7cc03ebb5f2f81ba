# Synthetic: name the large shape.
train: drawn://classify/train?rows=64
val: drawn://classify/val?rows=48
