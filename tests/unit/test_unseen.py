"""What a workload's search does about the parts of the run that it did not see."""

import pytest

from batchfit.core.records import Outcome, Trial
from batchfit.core.requests import DataFacts, TrialReply
from batchfit.core.settings import Settings
from batchfit.core.sweep_records import Verdict
from batchfit.finder.loop import run_trials
from batchfit.finder.room import with_room
from batchfit.finder.state import Search
from batchfit.report.following import joined_gaps
from batchfit.report.preflight import Preflight
from batchfit.report.preflight_text import marked_warnings
from batchfit.search.space import Space

GAP = "The end was not seen."


class Proportional:
    """A thousand samples fill it."""

    device_name, isolated, warnings = "cuda:0", True, ()

    def run(self, request):
        used = request.size << 20
        trial = Trial(
            request.size,
            Outcome.FIT if request.size <= 1000 else Outcome.OUT_OF_MEMORY,
            validation=request.validation,
            peak_bytes=used + 1,
            cap_bytes=1000 << 20,
            phase_bytes={"forward": used},
        )
        return TrialReply(trial)


def searched(unseen=(), **settings):
    search = Search(Space.of(Settings(progress=False, **settings)))
    search.runner, search.facts = Proportional(), DataFacts(unseen=unseen)
    return search, run_trials(search)


@pytest.mark.parametrize(
    ("settings", "size"), [({}, int(950 / 1.15)), ({"max_size": 500}, 500), ({"target_batch_size": 900}, 450)]
)
def test_a_gap_lowers_only_a_size_that_leaves_too_little_room(settings, size):
    search, seen = searched(**settings)
    result = with_room(search, seen, [GAP])
    assert seen.validated
    assert (result.batch_size, result.validated, result.unseen, result.warnings) == (size, False, [GAP], [GAP])
    assert len(result.trials) == len(seen.trials) + (size < seen.batch_size)


def test_a_second_gap_takes_no_more_room():
    search, first = searched(unseen=("The data was not read.",))
    result = with_room(search, first, [GAP])
    assert (result.batch_size, result.unseen) == (first.batch_size, [GAP, "The data was not read."])


def test_a_scan_that_fell_short_in_both_searches_is_told_once():
    short, again = "The scan of data was partial.", "The scan of the TensorDataset loader was partial."
    assert joined_gaps([short], [short, again, GAP]) == [short, GAP]
    assert joined_gaps([], [again, GAP]) == [again, GAP]


def test_a_preflight_says_first_what_was_not_seen():
    result = searched(unseen=(GAP,))[1]
    report = Preflight(Verdict.FITS, 8, [], warnings=["Another.", *marked_warnings(result)])
    lines = str(report).splitlines()
    assert (lines[0], lines[-1]) == (f"NOT validated: {GAP}", "Warning: Another.")
    assert "fits as written. That is NOT validated" in str(report)
