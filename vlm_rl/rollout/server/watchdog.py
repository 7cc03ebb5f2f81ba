"""watchdog.py TRAINER_PID MODULE ARGUMENTS...: runs a server, which ends when the trainer does, however that ends.

The server's interpreter runs this file, so it imports nothing of vlm_rl.
"""

import os
import runpy
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil


def end_with(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        trainer = psutil.Process(pid)
        while trainer.is_running() and trainer.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules are the trainer's
    threading.Thread(target=end_with, args=(int(sys.argv.pop(1)),), daemon=True).start()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
