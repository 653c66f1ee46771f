"""A plain run does not import what only other work needs, since that is most of its time."""

import subprocess
import sys

import pytest

UNNEEDED = {
    *("ftfy", "ijson", "jinja2", "loky", "matplotlib", "networkx", "numba", "pandas"),
    *("simulator.exporters", "simulator.importers", "simulator.measured", "simulator.playground"),
    *("simulator.studies.goodput", "simulator.studies.sweep", "simulator.cli.plan"),
}
LISTING = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"


@pytest.mark.parametrize(
    ("code", "also_unneeded"),
    [
        ("from simulator.cli import main; main(['run', 'classroom-1f1b'])", set()),
        ("import simulator; simulator.run('gpt3-175b').summary()", {"rich", "typer"}),
    ],
)
def test_a_plain_run_imports_nothing_heavy(code, also_unneeded):
    command = [sys.executable, "-c", LISTING + code]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "simpy" in imported
    assert not (UNNEEDED | also_unneeded).intersection(imported)
