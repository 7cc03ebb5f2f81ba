# Synthetic: coloured shapes, three questions a scene.
train: drawn://vqa/train?rows=72
val: drawn://vqa/val?rows=48
