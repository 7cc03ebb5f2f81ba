# Synthetic road scenes with a marker that gives the coordinates. No validation city is in the training set.
train: drawn://geospot.markers/train?rows=32
val: drawn://geospot.markers/val?rows=24
