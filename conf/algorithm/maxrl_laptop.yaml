# Short replies cost little beside their prompt, and a large group finds the labels that the model rarely says.
defaults:
  - maxrl
  - _self_

group_size: 32
on_truncation: zero  # or the replies may drift into sentences that happen to hold the label
normalizer: sequence  # by token, one lucky long reply would outweigh the short ones
