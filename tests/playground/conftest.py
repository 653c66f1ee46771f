import shutil
from threading import Thread

import pytest
from marionette_driver.marionette import Marionette
from playground.tabs import ChromiumTab, FirefoxTab

from simulator.playground.answers import offered
from simulator.playground.server import listening


@pytest.fixture(scope="module")
def server():
    with listening(*offered(None), port=0) as served:
        Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture(scope="module")
def chromium_tab(browser):
    return ChromiumTab(browser.new_page())


@pytest.fixture(scope="session")
def firefox_tab(tmp_path_factory):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    if firefox is None:
        pytest.skip("there is no firefox on PATH")
    folder = tmp_path_factory.mktemp("firefox")
    # It needs no network, and one process for all pages starts sooner.
    prefs = {"network.dns.disabled": True, "fission.autostart": False}
    prefs |= {"dom.ipc.processPrelaunch.enabled": False}
    log = str(folder / "log")
    driver = Marionette(
        bin=firefox, port=0, headless=True, workspace=str(folder), gecko_log=log, prefs=prefs
    )
    try:
        driver.start_session()
        yield FirefoxTab(driver)
    finally:
        driver.cleanup()


@pytest.fixture(params=["chromium_tab", "firefox_tab"])
def tab(request):
    """A tab in each browser. The page's script must run cleanly in it."""
    tab = request.getfixturevalue(request.param)
    yield tab
    assert tab.js("window.errors") == []
