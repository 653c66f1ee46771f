"""The playground's widget and a result's timeline, in one live JupyterLab on this machine."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

import simulator

PATIENCE_S = 120  # a limit for a loaded machine: each wait ends as soon as its condition holds
CELLS = ["import simulator\nsimulator.explore('buckets')", "simulator.run('classroom-1f1b')", ""]
SLIDER, CHART = "[name=bucket]", ".clustersim-embedded .tl-chart"
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"
KERNEL = f"{SESSION}?.session?.kernel"
OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    # These three keep it from looking anything up on the internet.
    "--LabApp.news_url=",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
SETTINGS = {
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells out of view are not drawn
    "apputils-extension/notification": {"fetchNews": "false"},
}


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def shown(locator):
    """Wait for an element to be in the page."""
    expect(locator).to_be_visible(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    path = tmp_path_factory.mktemp("lab") / "lesson.ipynb"
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)
    return path


@pytest.fixture(scope="module")
def address(notebook, tmp_path_factory):
    """Start a server that reads none of the user's settings, and give the notebook's address."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex()
    for name, values in SETTINGS.items():
        path = home / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(folders, str(home))
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(simulator.__file__).parents[1])}
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS, str(notebook.parent)]
    with subprocess.Popen(command, env=environment) as server:
        try:
            record = home / f"jpserver-{server.pid}.json"
            until(lambda: server.poll() is not None or any(home.glob("jpserver-*-open.html")))
            port = json.loads(record.read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/{notebook.name}?token={token}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def page(browser, address):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(1000 * PATIENCE_S)
    page.goto(address)
    wait_for_the_kernel(page)
    yield page
    page.close()


@pytest.fixture
def lab(page):
    """The page with fresh outputs, whatever the last test left."""
    command(page, "notebook:clear-all-cell-outputs")
    command(page, "notebook:run-all-cells")
    shown(page.locator(CHART))
    wait_for_the_run(page)
    return page


def command(page, name, **arguments):
    page.evaluate(
        "async (call) => void await jupyterapp.commands.execute(...call)", [name, arguments]
    )


def wait_for_the_kernel(page):
    page.wait_for_function(
        f"{KERNEL}?.status === 'idle' && {KERNEL}.connectionStatus === 'connected'"
    )


def wait_for_the_run(page):
    """Return the step time that the widget shows once it has its answer."""
    shown(page.locator(".playground[aria-busy=false]"))
    return page.locator(".pg-step b").last.inner_text()


def slide(page):
    page.press(SLIDER, "ArrowLeft")
    return wait_for_the_run(page)


@pytest.mark.parametrize("touched", [SLIDER, CHART], ids=["slider", "timeline"])
def test_the_notebook_is_saved_and_run_by_its_keys_after_a_control_has_had_the_arrows(
    lab, notebook, touched
):
    lab.press(touched, "ArrowLeft")
    expect(lab.locator(touched)).to_be_focused()
    notebook_was = notebook.read_bytes()
    lab.keyboard.press("Control+s")
    until(lambda: notebook.read_bytes() != notebook_was)

    prompt = lab.locator(".jp-Cell", has=lab.locator(touched)).locator(".jp-InputPrompt")
    prompt_was = prompt.inner_text()
    lab.keyboard.press("Shift+Enter")
    until(lambda: prompt.inner_text() not in (prompt_was, "[*]:"))


def test_each_timeline_is_drawn_whole_in_the_other_theme(lab):
    # The width in the canvas's own pixels, and whether its last corner is dark.
    read = """(all) => all.map((canvas) => [
      canvas.width,
      canvas.getContext("2d").getImageData(0, canvas.height - 1, 1, 1).data[0] < 128,
    ])"""
    canvases = lab.locator(".clustersim-timeline canvas")
    widths = canvases.evaluate_all("(all) => all.map((canvas) => canvas.clientWidth)")
    assert len(widths) == 4 and min(widths) > 300
    for theme in ("Dark", "Light"):
        command(lab, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expected = [[width, theme == "Dark"] for width in widths]
        until(lambda expected=expected: canvases.evaluate_all(read) == expected)
        lab.wait_for_selector("#jupyterlab-splash", state="detached")


def test_a_saved_widget_has_its_controls_and_its_pin_after_a_reload(lab):
    first = wait_for_the_run(lab)
    lab.get_by_text("Pin this run").click()
    second = slide(lab)
    assert second != first
    command(lab, "docmanager:save")
    lab.reload()
    shown(lab.get_by_text(f"Pinned, {first}"))
    assert wait_for_the_run(lab) == second
    assert slide(lab) not in (first, second)


def test_after_a_restart_of_the_kernel_the_widget_says_to_run_its_cell_again(lab):
    first = wait_for_the_run(lab)
    code = "simulator.playground.widget.respond = lambda *_: None"  # a run that never ends
    lab.evaluate(f"async (code) => void await {KERNEL}.requestExecute({{code}}).done", code)
    lab.press(SLIDER, "ArrowLeft")
    shown(lab.locator(".pg-progress"))
    lab.evaluate(f"{SESSION}.restartKernel()")
    advice = lab.locator(".pg-problem", has_text="run this cell again")
    shown(advice)  # for the request that was under way
    wait_for_the_kernel(lab)
    slide(lab)
    shown(advice)  # and for a new one

    lab.keyboard.press("Control+Enter")
    lab.wait_for_selector(".pg-problem", state="detached")
    assert wait_for_the_run(lab) == first
    assert slide(lab) != first
