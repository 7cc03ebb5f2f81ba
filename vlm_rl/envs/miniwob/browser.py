"""A browser that shows the page of any task and seed after any actions."""

from collections.abc import Iterator
from typing import Any

from miniwob import selenium_actions
from miniwob.constants import TASK_HEIGHT, TASK_WIDTH, WINDOW_HEIGHT, WINDOW_WIDTH
from miniwob.dom import DOMElement
from miniwob.reward import get_binary_reward
from miniwob.selenium_instance import HTML_DIR, SeleniumInstance

from vlm_rl.envs.miniwob.actions import SCALE, Action, Click, Page, Press, Type
from vlm_rl.envs.miniwob.chromium import Chromium

TASKS = sorted(file.stem for file in HTML_DIR.glob("miniwob/*.html"))
# No time limit, no animation and no blinking caret: a page depends on its seed and the actions alone.
_STOP_THE_CLOCK = """
core.EPISODE_MAX_TIME = 2 ** 31 - 1;
core.hideDisplay();
if (window.jQuery) jQuery.fx.off = true;
document.head.insertAdjacentHTML("beforeend", "<style>* {caret-color: transparent; transition: none}</style>");
"""


class Browser:
    def __init__(self) -> None:
        self._chromium = Chromium()
        self._driver: Any = self._chromium.driver
        window = {"width": WINDOW_WIDTH, "height": WINDOW_HEIGHT, "deviceScaleFactor": 1, "mobile": False}
        self._driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", window)

    def play(self, task: str, seed: int, actions: tuple[Action, ...]) -> Page:
        """Loads the page again, so nothing is left from the episode before. The reward has no time penalty."""
        instance = SeleniumInstance(0, task)
        instance.driver = driver = self._driver
        driver.get(instance.url)
        driver.execute_script(_STOP_THE_CLOCK)
        instance.begin_task(seed)
        for action in actions:
            self._act(action)
        state = instance.get_metadata()
        page = Page(True, get_binary_reward(state) > 0) if state["done"] else self._look()
        if actions:  # or the next page would have an element under the pointer
            selenium_actions.execute_move_coords(WINDOW_WIDTH - 1, 0, driver)
        return page

    def _act(self, action: Action) -> None:
        match action:
            case Click(x, y):
                selenium_actions.execute_click_coords(x / SCALE, y / SCALE, self._driver)
            case Type(text):
                selenium_actions.execute_type_text(text, self._driver)
            case Press(key):
                selenium_actions.execute_press_key(key, self._driver)

    def _look(self) -> Page:
        utterance, dom = self._driver.execute_script("return [core.getUtterance(), core.getDOMInfo()];")
        clip = {"x": 0, "y": 0, "width": TASK_WIDTH, "height": TASK_HEIGHT, "scale": SCALE}
        png = self._driver.execute_cdp_cmd("Page.captureScreenshot", {"clip": clip})["data"]
        instruction = utterance["utterance"] if isinstance(utterance, dict) else utterance
        return Page(False, False, f"data:image/png;base64,{png}", instruction, tuple(_labels(DOMElement(dom))))

    def close(self) -> None:
        self._chromium.close()


def _labels(root: DOMElement) -> Iterator[tuple[str, Click]]:
    for element in root.subtree_elements:
        x, y = element.left + element.width / 2, element.top + element.height / 2
        if element.text and element.ref > 0 and 0 <= x < TASK_WIDTH and 0 <= y < TASK_HEIGHT:
            yield element.text, Click(round(x * SCALE), round(y * SCALE))
