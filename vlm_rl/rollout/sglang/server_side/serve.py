"""serve.py TRAINER_PID FLAGS...: SGLang's own server, which ends when the trainer does, however that ends."""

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
    threading.Thread(target=end_with, args=(int(sys.argv.pop(1)),), daemon=True).start()
    key = os.environ["SGLANG_ADMIN_API_KEY"]  # any user of the machine can read a command line
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
