# Synthetic: parallelograms and kites, three questions a diagram.
train: drawn://geo3k/train?rows=72
val: drawn://geo3k/val?rows=48
