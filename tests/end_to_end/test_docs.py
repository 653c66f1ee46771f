"""The examples of the README and docs/ run. docs/extending.md says how to mark one."""

import io
import re
import shlex
from collections import namedtuple
from pathlib import Path

import pytest
import typer
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

import simulator
from simulator.cli import COMMANDS, app_of, main
from simulator.scenario.read import yaml_text
from simulator.scenario.read.source import load
from simulator.scenario.resolve.setup import prepare

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^(?:<!-- (skip|file):? ?(.*?) ?-->\n+)?```(\w*)\n((?s:.*?))^```$", re.M)
# Marked so, or known to take many seconds.
SLOW = re.compile(r"#.*\bslow\b|\b(llama3-405b|deepseek-v3|gpt-1t)\b|validate(?!.*(csv|--family))")

Block = namedtuple("Block", "mark argument language text line")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    text = text_of(page)
    for match in FENCED.finditer(text):
        yield Block(*match.groups(), text.count("\n", 0, match.start(4)))


def check_scenario(text):
    """A fragment is laid over a whole scenario."""
    data, _ = yaml_text.parse(text, "example")
    keys = set(load(data).data)
    whole = "cluster" in keys and keys & {"model", "jobs"}
    prepare(data) if whole else prepare("gpt3-175b", data)


def run_commands(text, capsys):
    """Returns what they print. A comment that gives a verdict on memory must be right."""
    printed = []
    for line in text.replace("\\\n", " ").splitlines():
        if not (match := re.match(r"(?:\$ )?(?:\.venv/bin/)?clustersim (.*)", line)):
            continue
        command, _, target = re.split(r"\s[#|]", match[1])[0].partition(" > ")
        name, *arguments = shlex.split(command)
        if SLOW.search(line) or name == "explore":  # which serves until it is stopped
            typer.main.get_command(app_of()).commands[name].make_context(name, arguments)
            continue
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([name, *arguments])
        out, err = capsys.readouterr()
        assert ended.value.code == 0, f"{line}\n{err}"
        if target:
            Path(target.strip()).write_text(out, encoding="utf-8")
        if verdict := re.search(r"# (fits|does not fit|marginal)$", line):
            assert f"Memory  {verdict[1]}:" in out, line
        printed.append(out)
    return "".join(printed)


def touch(figure, target, **options):
    if not isinstance(target, io.IOBase):
        Path(target).touch()


@each_page
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    # Plots are built but not rasterised, which would take most of the time.
    monkeypatch.setattr(Figure, "savefig", touch)
    namespace, printed = {}, ""
    for block in blocks_of(page):
        if block.mark == "skip":
            continue
        try:
            if block.mark == "file":
                Path(block.argument).write_text(block.text, encoding="utf-8")
            if block.language == "python":
                exec(compile("\n" * block.line + block.text, page, "exec"), namespace)
            elif block.language == "yaml":
                check_scenario(block.text)
            elif block.language in ("sh", "bash", "console"):
                printed = run_commands(block.text, capsys)
            elif block.language == "text" and printed and block.text.startswith("Memory  "):
                assert block.text in printed
        except Exception as error:
            error.add_note(f"in the example at {page.name}:{block.line}")
            raise
        finally:
            plt.close("all")


@each_page
def test_links_and_cited_tests_exist(page):
    text = FENCED.sub("", text_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", text_of(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
    for path, test in re.findall(r"`((?:\w+/)+\w+\.py)(?:::(\w+))?`", text):
        assert (ROOT / path).exists(), path
        assert not test or f"def {test}(" in text_of(path), test


def test_every_command_function_and_summary_key_is_described():
    for page, names in (
        ("commands", COMMANDS),
        ("api", simulator.__all__),
        ("results", simulator.run("classroom-gpipe").summary()),
    ):
        text = text_of(f"docs/{page}.md")
        assert [name for name in names if not re.search(rf"`(simulator\.)?{name}\b", text)] == []


def test_the_fine_tuning_page_gives_the_peak_that_comes_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks_of("docs/fine-tuning.md"):
        if block.mark == "file":
            Path(block.argument).write_text(block.text, encoding="utf-8")
    text = text_of("docs/fine-tuning.md")
    peak_gb = int(re.search(r"a peak of about (\d+) GB", text)[1])
    figures = simulator.run("lora.yaml").summary()
    assert figures["peak_memory_bytes"] == pytest.approx(peak_gb * 1e9, rel=0.05)
