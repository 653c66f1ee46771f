"""`clustersim goodput`."""

from simulator.cli.common import json_text, note, print_json, print_view, write_plot
from simulator.cli.options import AsJson, Out, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress


def goodput(
    scenario: ScenarioName,
    overrides: OverridesOption = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Simulate a whole run under failures: how long, and how often to save."""
    with shown_progress() as progress:
        from simulator.scenario.read.files import prepare_folder, write_text
        from simulator.scenario.resolve.setup import prepare
        from simulator.studies.goodput.result import Goodput, settings_of
        from simulator.studies.goodput.study import study_of

        progress("reading the scenario", None)
        setup = prepare(scenario, parse_overrides(overrides))
        prepare_folder(out)
        study = study_of(setup, progress)
        result = Goodput(study)
        plots = {
            "progress.png": result.plot_progress,
            "interval.png": result.plot_interval,
            "size.png": result.plot_size,
        }
        if out is not None:
            write_text(out / "summary.json", json_text(result.summary()))
            for name, plot in plots.items():
                progress(f"writing {name}", None)
                write_plot(out / name, plot())

    if as_json:
        print_json(result.summary())
    else:
        from simulator.views.text.goodput import goodput_view

        print_view(goodput_view(settings_of(study), result.summary()))
        if out is not None:
            note(f"\nWrote summary.json, {', '.join(plots)} to {out}")
