# A small model often misreads one letter, so training gives partial credit.
defaults:
  - extract
  - _self_

rewards:
  similarity:
    weight: 1.0
