# Synthetic: pairs of shapes, twelve rows for every four images.
train: drawn://nlvr2/train?rows=72
val: drawn://nlvr2/val?rows=48
