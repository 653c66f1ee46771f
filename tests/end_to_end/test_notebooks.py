"""Every notebook runs whole, with its solutions, and is committed with small outputs."""

import ast
import os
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
# Forgets the last notebook's names. Pictures are drawn small, and without a pass to crop them.
FRESH = """%reset -f
%config InlineBackend.print_figure_kwargs = {"bbox_inches": None, "dpi": 30}"""

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def kinds_of_output(notebook):
    """Without widgets, which are not committed, or standard error, which holds progress."""
    return [
        [
            sorted(set(output.get("data", [output.output_type])) - {WIDGET})
            for output in cell.get("outputs", [])
            if output.get("name") != "stderr"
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
    code += f"\n{solutions_of(path)}"
    modules = re.findall(r"^(?:from|import) ((?:simulator|schedules|topologies)\S*)", code, re.M)
    assert set(modules) <= PUBLIC
    assert set(re.findall(r"(?<!from )\bsimulator\.(\w+)", code)) <= set(simulator.__all__)
    used = [node.attr for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)]
    assert not [name for name in used if re.match("_[a-z]", name)]
    assert all((FOLDER / target).exists() for target in re.findall(r"\]\(([^)#]+)", prose))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One kernel for all the notebooks, since starting one costs more than most of them do."""
    folder = tmp_path_factory.mktemp("notebooks")
    notebook = nbformat.v4.new_notebook()
    client = NotebookClient(notebook, timeout=120, resources={"metadata": {"path": folder}})
    # Without MPLBACKEND, the kernel draws inline.
    with client.setup_kernel(env={k: v for k, v in os.environ.items() if k != "MPLBACKEND"}):
        yield client


def execute(client, cells):
    client.nb.cells = [nbformat.v4.new_code_cell(FRESH), *cells]
    for index, cell in enumerate(client.nb.cells):
        client.execute_cell(cell, index)


def solutions_of(path):
    return (FOLDER / "solutions" / f"{path.stem}.py").read_text(encoding="utf-8")


@each_notebook
def test_every_exercise_has_a_solution_with_its_reasoning_and_a_check(path):
    exercises = nbformat.read(path, as_version=4).cells[-1].source
    assert "## Exercises" in exercises
    _, *parts = re.split(r"^# %% Exercise (\d+)\n", solutions_of(path), flags=re.M)
    assert parts[::2] == re.findall(r"^(\d+)\. ", exercises, re.M) != []
    for solution in parts[1::2]:
        assert solution.startswith("# ")
        assert any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(solution)))


@each_notebook
def test_a_notebook_shows_what_was_committed_and_its_solutions_hold(path, client):
    assert path.stat().st_size < 400_000
    notebook = nbformat.read(path, as_version=4)
    committed = kinds_of_output(notebook)
    execute(client, [*notebook.cells, nbformat.v4.new_code_cell(solutions_of(path))])
    assert kinds_of_output(notebook) == committed
