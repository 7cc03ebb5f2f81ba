import vlm_rl.check
from vlm_rl.config import run_command

if __name__ == "__main__":
    run_command(vlm_rl.check.check, vlm_rl.check.__doc__, writes_folder=False)
