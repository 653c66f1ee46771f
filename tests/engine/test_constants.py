"""A constant that is said to be another's stays equal to it, also under a fit."""

from simulator.cost.constants import CONSTANTS, ENTRIES, KernelFit


def test_heirs_follow_a_trial_value_and_keep_their_own_entries():
    trial = CONSTANTS.replaced({"gpu.ampere.flash_half_width": 99, "gpu.ampere.gemm": 0.01})
    for heir in ("volta", "cdna3", "mi325x"):  # by its table, by one entry, and through both
        fit = trial.table(KernelFit, f"gpu.{heir}")
        assert (fit.flash_half_width, fit.gemm) == (99, ENTRIES[f"gpu.{heir}.gemm"].value)


def test_no_entry_is_a_copy_in_words():
    sources = (entry.source.removeprefix("assumed: ") for entry in ENTRIES.values())
    assert not [source for source in sources if source.startswith("as ")]
