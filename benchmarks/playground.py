"""Times the playground in Chromium, and checks its widget in a live JupyterLab.

    python benchmarks/playground.py         from a control's change until the new picture is painted
    python benchmarks/playground.py --lab   the widget, before and after a reload

They need the `test` extra and chromium on PATH, and `--lab` the `notebooks` extra too.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from playwright.sync_api import Page, expect, sync_playwright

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
def running(command: list[str], **environment: str) -> Iterator[subprocess.Popen[str]]:
    """Run a server for as long as the block lasts."""
    env = os.environ | environment
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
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


def check_in_lab(page: Page, folder: Path) -> None:
    """Use the widget in a new JupyterLab, reload the page, and use it again."""
    source = "import simulator\nsimulator.explore('buckets')"
    cell = {"cell_type": "code", "id": "a", "source": source, "execution_count": None}
    notebook = {
        "cells": [{**cell, "metadata": {}, "outputs": []}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    }
    path = folder / "lesson.ipynb"
    path.write_text(json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 5}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    command = ["jupyter-lab", "--no-browser", "--allow-root", "--log-level=ERROR", str(folder)]
    command += ["--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"]
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with running(command, JUPYTER_TOKEN=token, JUPYTER_CONFIG_DIR=str(folder / "config")) as lab:
        while lab.poll() is None and not _is_listening(port):
            time.sleep(0.2)
        page.goto(f"http://127.0.0.1:{port}/lab/tree/{path.name}?token={token}")
        page.get_by_text("| Idle").wait_for()
        page.click(".jp-Cell .cm-content")
        page.keyboard.press("Control+Enter")
        step = page.locator(".pg-step b")
        expect(step).to_have_text("60 ms")
        page.get_by_text("Pin this run").click()
        page.press("[name=bucket]", "ArrowLeft")
        expect(step).to_have_text("54 ms")
        page.get_by_title("Save and create checkpoint").click()
        expect(page.locator(".jp-mod-dirty")).to_have_count(0)

        page.reload()
        expect(step).to_have_text("54 ms")
        expect(page.get_by_text("Pinned, 60 ms")).to_be_visible()
        page.press("[name=bucket]", "ArrowLeft")
        expect(step).to_have_text("51 ms")
        print("After a reload, the widget has its controls and its pinned run, and still answers.")


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        window = browser.new_page(viewport={"width": 1440, "height": 900})
        if "--lab" in sys.argv:
            check_in_lab(window, Path(scratch))
        else:
            time_redraws(window)
