# Synthetic: labels with two lines of text.
train: drawn://ocr/train?rows=32
val: drawn://ocr/val?rows=16
