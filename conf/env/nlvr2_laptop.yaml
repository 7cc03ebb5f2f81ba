# Asked for true or false, SmolVLM-256M says the same whatever the images show.
defaults:
  - nlvr2
  - _self_

instruction: Is that right? Answer yes or no.
