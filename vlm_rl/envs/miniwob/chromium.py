"""Starts a headless Chromium that cannot outlive this process."""

import os
import re
import shutil
import subprocess
import tempfile

from selenium.common.exceptions import WebDriverException
from selenium.webdriver import ChromeOptions, Remote
from selenium.webdriver.chrome.remote_connection import ChromeRemoteConnection

from vlm_rl.errors import UserError

_INSTALL = "on Debian, run `apt-get install chromium chromium-driver`"
# `read` returns when our end of the pipe closes, which the kernel does even after SIGKILL. `kill 0` then ends the
# shell's process group, which holds the driver and the browser.
_GUARD = """
"$0" --port=0 &
exec >&-
trap '' TERM
read _
kill 0
wait
rm -rf "$TMPDIR" || { sleep 1; rm -rf "$TMPDIR"; }
"""
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--no-sandbox",  # as miniwob does: containers have no sandbox, and only its own files are opened
    "--host-resolver-rules=MAP * ~NOTFOUND",  # no updates and no statistics
    "--disable-smooth-scrolling",
    "--disable-partial-raster",  # or the pixels depend on which frames were drawn before
)


def find_programs() -> tuple[str, str]:
    """The browser and its driver. The variables are miniwob's own."""
    browsers = ("chromium", "chromium-browser", "google-chrome")
    return _find("MINIWOB_CHROME_BINARY", *browsers), _find("MINIWOB_CHROMEDRIVER", "chromedriver")


def _find(variable: str, *names: str) -> str:
    given = os.environ.get(variable)
    if path := next(filter(None, map(shutil.which, [given] if given else names)), None):
        return path
    if given:
        raise UserError(f"{variable}={given} is not a program: correct it, or unset it to use {names[0]} from PATH")
    raise UserError(f"MiniWoB++ needs {names[0]}, which is not on PATH: {_INSTALL}, or set {variable} to its path")


class Chromium:
    """We start the driver ourselves, so Selenium Manager, which downloads drivers and sends statistics, never runs."""

    def __init__(self) -> None:
        browser, driver = find_programs()
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, driver],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"TMPDIR": tempfile.mkdtemp(prefix="miniwob-")},
            start_new_session=True,  # Ctrl-C lets the run finish its step, which needs the browser
        )
        try:
            self.driver = self._connect(browser, driver)
        except BaseException:
            self.close()
            raise

    def _connect(self, browser: str, driver: str) -> Remote:
        lines = self._guard.stdout or ()
        started = next(filter(None, (re.search(r"successfully on port (\d+)", line) for line in lines)), None)
        if not started:
            raise UserError(f"{driver} exited as it started: run it to see why. To install another, {_INSTALL}")
        options = ChromeOptions()
        options.binary_location = browser
        options.arguments.extend(_FLAGS)
        try:
            return Remote(ChromeRemoteConnection(f"http://127.0.0.1:{started[1]}", ignore_proxy=True), options=options)
        except WebDriverException as error:
            reason = " ".join(str(error.msg).split())
            raise UserError(f"{driver} could not start {browser}, whose version it must match: {reason}") from None

    def close(self) -> None:
        self._guard.communicate("\n")  # a forked reward worker may hold the pipe open
