# Few seeds, which repeat: on a CPU, a new image costs more than the rest of its group.
train: drawn://gym/train?rows=64
val: drawn://gym/val?rows=80
