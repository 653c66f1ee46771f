"""Every notebook runs from top to bottom, and is committed with small outputs."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import simulator

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
PUBLIC = {"simulator", "simulator.ops", "simulator.actions"}
# DualPipe needs an even number of ranks, so this redraws once and then is refused.
MOVE_SLIDERS = "gpus.value = 3\nmenu.value = 'dualpipe'"

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def kinds_of_output(notebook):
    """Without widgets, which are not committed, or standard error, which holds progress."""
    return [
        [
            sorted(output.get("data", [output.output_type]))
            for output in cell.get("outputs", [])
            if output.get("name") != "stderr" and WIDGET not in output.get("data", {})
        ]
        for cell in notebook.cells
    ]


def test_the_index_lists_every_notebook():
    listed = re.findall(r"\]\((\S+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed and listed == [path.name for path in NOTEBOOKS]


@each_notebook
def test_a_notebook_keeps_to_the_public_api_and_its_links_lead_somewhere(path):
    cells = nbformat.read(path, as_version=4).cells
    code, prose = (
        "\n".join(cell.source for cell in cells if cell.cell_type == kind)
        for kind in ("code", "markdown")
    )
    modules = re.findall(r"^(?:from|import) ((?:simulator|schedules|topologies)\S*)", code, re.M)
    assert set(modules) <= PUBLIC
    assert set(re.findall(r"(?<!from )\bsimulator\.(\w+)", code)) <= set(simulator.__all__)
    used = [node.attr for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)]
    assert not [name for name in used if re.match("_[a-z]", name)]
    assert all((FOLDER / target).exists() for target in re.findall(r"\]\(([^)#]+)", prose))


@each_notebook
def test_a_notebook_runs_and_shows_what_was_committed(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # so that the kernel draws inline
    assert path.stat().st_size < 400_000
    notebook = nbformat.read(path, as_version=4)
    committed = kinds_of_output(notebook)
    client = NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}})
    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
        assert kinds_of_output(notebook) == committed
        for cell in [cell for cell in notebook.cells if "IntSlider(" in cell.source]:
            notebook.cells.append(nbformat.v4.new_code_cell(MOVE_SLIDERS))
            client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)
            assert "even" in cell.outputs[-1].data["text/plain"]
