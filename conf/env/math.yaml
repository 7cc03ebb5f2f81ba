# General maths: geo3k, with Math-Verify as its grader. It needs the `math` extra.
defaults:
  - geo3k
  - _self_

rewards:
  accuracy:
    _target_: vlm_rl.envs.geo3k.math_verify.MathVerify
    processes: 2
