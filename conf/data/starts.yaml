# For an env that makes its own observations: each row is only a seed to start from.
train: drawn://gym/train?rows=4096
val: drawn://gym/val?rows=48
