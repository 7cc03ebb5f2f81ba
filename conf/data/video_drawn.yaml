# Synthetic: clips of three frames, from a pool of 18. No order of colours is in both sets.
train: drawn://video/train?rows=144
val: drawn://video/val?rows=48
