# Keys that no file here sets have their defaults in vlm_rl/settings/.
defaults:
  - schema
  - _self_
  - command
  - model: smolvlm_256m
  - backend: fsdp
  - rollout: embedded
  - algorithm: ppo
  - env: geospot
  - curriculum: none
  - data: parquet
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: ${folder:${output_dir},outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}}
  sweep:
    dir: ${folder:${output_dir},multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}}
  callbacks:
    check_sweep:
      _target_: vlm_rl.config.CheckSweep
  help:
    template: |
      ${hydra.help.header}

      Recipes (+recipe=NAME; your own come from --config-dir DIR):
      ${hydra.help.footer}

      Groups (GROUP=OPTION):
      $APP_CONFIG_GROUPS
      Any key can be set, as in optim.lr=1e-6. --cfg job shows them all, and --hydra-help shows Hydra's own flags.
