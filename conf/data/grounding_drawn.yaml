# Synthetic: two shapes a picture, and a row for the box of each.
train: drawn://grounding/train?rows=48
val: drawn://grounding/val?rows=24
