# SGLang with the share of each GPU that verl and EasyR1 give their engine. A running server has its own.
name: sglang
memory_fraction: ${unless:${rollout.url},0.6}
