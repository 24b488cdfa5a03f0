"""Recordings, written by hand or by loops that only pretend to work."""

from batchfit.core.requests import TrialRequest
from batchfit.core.units import MIB
from batchfit.pacing import fast_forward
from batchfit.pacing.time_spent import TimeSpent
from batchfit.recording.learned import Learned
from batchfit.recording.loop_book import LoopBook, Reading
from batchfit.recording.loops import ORDINARY, SMALL, Loop
from batchfit.recording.recording import DeviceRecord, Recording, StepEnd

LETTERS = {SMALL: ".", ORDINARY: "o"}  # and W for a worst batch


def recording_of(trial="validation", earlier=None, levels_mib=(), **fields):
    request = TrialRequest(16, 1, 3, 0.05, validation=trial == "validation", scouts=trial == "scout")
    device = DeviceRecord("cuda:0", baseline_bytes=0, budget_bytes=1000 * MIB, cap_bytes=950 * MIB)
    steps = [StepEnd(level * MIB) for level in levels_mib]
    return Recording(request, earlier or Learned(), **{"device": device, "steps": steps} | fields)


class Pretence:
    """Takes a loop's items as a program would. Each turn takes a second, and may keep memory."""

    def __init__(self, recording, seconds=1e9, kept_bytes=0):
        self.recording, self.book, self.reasons = recording, LoopBook(recording), []
        self.limit, self.seconds, self.kept_bytes, self.level = seconds, 0.0, kept_bytes, MIB

    def loader(self, length, accumulation=1, event_at=None, name="train", **traits):
        """One pass, as a letter for each batch that it was served."""
        loop = Loop(name, name, is_range=False, **{"batch_size": 16, "can_lighten": True, "worst_count": 1} | traits)
        run, letters = self.book.begin(self.recording.course.loops.setdefault(name, loop), length, self._now()), ""
        while self._arrive(run):
            if (goal := fast_forward.pile_goal(self.recording, run, self._time())) is not None:
                self.book.levels.set_pile_goal(run, goal)
            choice = fast_forward.next_batch(self.recording, run, self._time())
            self.book.serve_batch(run, choice.kind, choice.cuts_pass, self.seconds)
            self.reasons.append(choice.reason)
            letters += LETTERS.get(choice.kind, "W")
            self._work((run.index + 1) % accumulation == 0, run.index == event_at)
        return letters

    def range(self, length):
        run, indices = self.book.begin(Loop("steps", "steps", is_range=True), length, self._now()), []
        self.recording.course.loops["steps"] = run.loop
        while self._arrive(run):
            choice = fast_forward.next_index(self.recording, run, self._time())
            self.book.serve_index(run, choice.value, self.seconds)
            indices.append(choice.value)
            self._work(True, False)
        return indices

    def _arrive(self, run):
        self.book.arrive(run, self._now())
        self.book.prove_news(on_another_rank=False)
        if run.at_end:
            self.book.exhaust(run)
        return run.is_open

    def _work(self, steps, has_event):
        if has_event:
            self.book.note_line("train.py:9")
        if steps:
            self.book.note_lasting_change("the optimizer's state", 1)
        self.recording.work += 2 + steps
        self.recording.backward_passes += 1
        self.recording.optimizer_steps += steps
        self.seconds += 1
        self.level += self.kept_bytes if self.recording.course.is_full else self.kept_bytes // 8

    def _now(self):
        return Reading(self.level, 0, self.seconds)

    def _time(self):
        return TimeSpent(self.seconds, self.limit)
