"""`clustersim goodput`."""

from simulator.cli.common import json_text, note, picture, print_json, print_view
from simulator.cli.options import AsJson, Force, Out, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress

_FILES = ("summary.json", "progress.png", "interval.png", "size.png")


def goodput(
    scenario: ScenarioName,
    overrides: OverridesOption = None,
    out: Out = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a whole run under failures: how long, and how often to save."""
    with shown_progress() as progress:
        from simulator.cli.destination import Contents, claim, scenario_files
        from simulator.simulation.sources import prepare_any
        from simulator.studies.goodput.result import Goodput, settings_of
        from simulator.studies.goodput.study import study_of

        progress("reading the scenario", None)
        setup = prepare_any(scenario, keys := parse_overrides(overrides))
        folder = out and claim(out, _FILES, scenario_files([scenario], keys), force)
        study = study_of(setup, progress)
        result = Goodput(study)
        plots = {
            "progress.png": result.plot_progress,
            "interval.png": result.plot_interval,
            "size.png": result.plot_size,
        }
        if folder:
            files: dict[str, Contents] = {"summary.json": json_text(result.summary())}
            for name, plot in plots.items():
                progress(f"writing {name}", None)
                files[name] = picture(plot())
            folder.write(files)

    if as_json:
        print_json(result.summary())
    else:
        from simulator.views.text.goodput import goodput_view

        print_view(goodput_view(settings_of(study), result.summary()))
        if out is not None:
            note(f"\nWrote {', '.join(_FILES)} to {out}")
