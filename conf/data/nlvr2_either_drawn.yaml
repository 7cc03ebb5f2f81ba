# Synthetic: pairs of shapes, and four statements about each pair.
train: drawn://nlvr2.either/train?rows=64
val: drawn://nlvr2.either/val?rows=56
