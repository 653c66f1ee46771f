from threading import Thread

import pytest

from simulator.playground.answers import offered
from simulator.playground.server import listening


@pytest.fixture(scope="module")
def server():
    with listening(*offered(None), port=0) as served:
        Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()
