"""Times the playground in Chromium, from a control's change until the new picture is painted.

Usage: python benchmarks/playground.py. It needs the `test` extra, and chromium on PATH.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from playwright.sync_api import Page, sync_playwright

from simulator.playground.lessons import LESSONS

TARGET_MS = 200
SETTLED = ".playground[aria-busy=false]"
# A task that is queued from a frame's callback runs once that frame has been painted.
TIME_A_CHANGE = """async ([name, place]) => {
  const inputs = document.querySelectorAll(`[name=${name}]`), began = performance.now();
  if (inputs.length > 1) inputs[place].click();
  else Object.assign(inputs[0], { value: place }).dispatchEvent(new Event("input"));
  const busy = document.querySelector(".playground");
  await new Promise((done) => new MutationObserver(done).observe(busy, { attributes: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - began;
}"""


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """Run a server for as long as the block lasts."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def time_redraws(page: Page) -> None:
    """Move every control of every lesson through all its values, and print how long each took."""
    command = [sys.executable, "-m", "simulator", "explore", "--port=0", "--no-browser"]
    with running(command) as server:
        assert server.stdout
        url = server.stdout.readline().split()[-1]
        print(f"lesson    changes  median  slowest  (the target is {TARGET_MS} ms)")
        for lesson in LESSONS.values():
            page.goto("about:blank")
            page.goto(f"{url}#lesson={lesson.name}")
            page.wait_for_selector(SETTLED)
            times_ms = []
            for control in lesson.controls:
                usual = list(control.options).index(control.default)
                for place in [*(n for n in range(len(control.options)) if n != usual), usual]:
                    times_ms.append(page.evaluate(TIME_A_CHANGE, [control.name, place]))
            figures = f"{len(times_ms):7} {median(times_ms):4.0f} ms  {max(times_ms):4.0f} ms"
            print(f"{lesson.name:9} {figures}")


if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        time_redraws(browser.new_page(viewport={"width": 1440, "height": 900}))
