"""Run notebooks in place, and keep their outputs small and the same from run to run.

Usage: python notebooks/refresh.py [NOTEBOOK ...], by default all of them.
"""

import base64
import io
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"
SCRIPT_OR_STYLE = re.compile(r"<(script|style)\b.*?</\1>\n?", re.DOTALL)
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def execute(notebook):
    """Run every cell in a fresh kernel and an empty folder. An error in any of them is raised."""
    environment = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"}
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=600, record_timing=False)
        client.execute(cwd=folder, env=environment)


def tidy(notebook):
    """Drop warnings, progress and widgets, which need a live kernel, and shrink the pictures.

    A timeline keeps only its still picture, since scripts do not run in someone else's notebook.
    """
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata = {}
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET, None)  # its text says to run the cell
            if "text/html" in output.get("data", {}):
                output.data["text/html"] = SCRIPT_OR_STYLE.sub("", output.data["text/html"])
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = in_fewer_colours(output.data["image/png"])


def in_fewer_colours(png):
    picture = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    smaller = io.BytesIO()
    picture.quantize(128, Image.Quantize.MAXCOVERAGE).save(smaller, "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def main(names):
    for path in map(Path, names or sorted(Path(__file__).parent.glob("*.ipynb"))):
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        tidy(notebook)
        nbformat.write(notebook, path)
        print(f"{path.name}: {path.stat().st_size // 1000} KB")


if __name__ == "__main__":
    main(sys.argv[1:])
