# Synthetic: two shapes a picture.
train: drawn://caption/train?rows=24
val: drawn://caption/val?rows=16
