# Synthetic: receipts with a company, a date and a total.
train: drawn://extract/train?rows=32
val: drawn://extract/val?rows=16
