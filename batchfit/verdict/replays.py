"""What replays of a trial's allocations say about its size, and about others."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from batchfit.core.records import Outcome
from batchfit.core.requests import Failure
from batchfit.core.units import MIB
from batchfit.memory import reductions
from batchfit.memory.events import Event
from batchfit.memory.longer_runs import LongerRuns
from batchfit.memory.pile_epochs import PileEpochs
from batchfit.memory.pile_run import PileRun
from batchfit.memory.replay import LESS_ROOM, Replayer, Runs
from batchfit.memory.sizes import descending, stepping_down
from batchfit.memory.trace import NotTracedError
from batchfit.memory.whole_run import WholeRun
from batchfit.recording.recording import Recording
from batchfit.verdict.findings import less_fragmentation
from batchfit.verdict.projection import Projection
from batchfit.verdict.trace_parts import opening_of, pile_epochs_of, pile_run_of, whole_run_of

_FULL_SHARE = 0.92  # of the size whose tensors would fill the cap; above it, a forecast has too little to gain
_WORTH_A_FORECAST = 1.03  # times a size that has passed; the search would not validate a nearer one
_FORECAST_ROOM = 0.99  # validation draws other runs, and should pass them all the same
_WHOLE_RUN_ROOM = 0.995  # the next trial's turns are not quite those of this one
_STEP_DOWN = 0.96  # between sizes that each cost many whole runs, as a mixture's and a pile's do
# Of the size, below one that took much work to refute. Its neighbours would take as much, and pass only by chance.
_SKIPPED_BY_REQUEST, _MOST_SKIPPED = 0.03 / 1_000_000, 0.03
_FRAGMENTS = "It ran, but replays of its allocations show that fragmentation would end a longer run."
_CUTS_UP = "It ran, but its pile would cut up a block that the steps need, and so end a longer run."
CONSTANT_RETRIES = "It fits only through allocator retries at every step, which is slow."


@dataclass(frozen=True)
class Replayed:
    failure: Failure | None = None  # one that only a longer run would meet
    forecast: int | None = None  # the size that should pass validation
    warning: str = ""


def replay(recording: Recording, projection: Projection) -> Replayed:
    allocations = recording.allocations
    device = recording.device
    if allocations.not_traced:
        return _not_replayed(allocations.not_traced)
    if not (allocations.events and device.cap_bytes and device.budget_bytes):
        return Replayed()
    replays = _Replays(recording, device.cap_bytes, device.budget_bytes)
    try:
        if projection.is_piling:
            return replays.beside_pile(projection)
        if allocations.turn_starts and recording.request.forecast_up_to:
            return replays.with_whole_trial(recording.request.forecast_up_to)
        return replays.of_opening(recording.request.forecast_up_to)
    except Exception as error:  # batchfit's own trouble says nothing of the size
        return _not_replayed(f"a replay raised {error!r}")


def fits_under_cap(recording: Recording, cap_bytes: int) -> bool:
    """For a cap that came down after the cache had filled: whether the trial would have run under it all along."""
    allocations = recording.allocations
    room = cap_bytes - (recording.device.baseline_bytes or 0)
    return bool(allocations.events and Replayer(allocations.rules).serve(allocations.events, room))


def fragmented(message: str, recording: Recording) -> Failure:
    return Failure(Outcome.OUT_OF_MEMORY, message, remedy=f"{message} {less_fragmentation(recording)}")


def _not_replayed(reason: str) -> Replayed:
    return Replayed(
        warning=f"The validation's allocations could not be replayed ({reason}), so fragmentation in a longer run was "
        "not checked. If the shapes of your batches vary, raise margin."
    )


class _Replays:
    """The questions that are put to the replayer. Its rooms are what the trial's own allocations may reserve."""

    def __init__(self, recording: Recording, cap_bytes: int, budget_bytes: int) -> None:
        self._recording = recording
        self._request = recording.request
        self._is_mixture = recording.notes.shapes[0].is_mixture
        held = recording.device.baseline_bytes or 0
        self._validation_room = min(cap_bytes, budget_bytes - recording.device.extra_context_bytes) - held
        self._whole_trial_room = int(_WHOLE_RUN_ROOM * cap_bytes) - held
        self._real_room = budget_bytes - held
        # A longer run gets the margin, which is there for that. A mixture's runs only sample its steps, so they do not.
        self._longer_room = cap_bytes - held if self._is_mixture else self._real_room

    def of_opening(self, most: int | None, has_pile: bool = False) -> Replayed:
        """Longer runs, built from the first steps. A pile has replays of its own, so it is left out of these."""
        allocations = self._recording.allocations
        events, starts, change = opening_of(allocations)
        if not starts or allocations.is_captured:
            return Replayed()
        size = self._request.size
        extents = allocations.batch_extents
        if fixed := self._request.fixed_counts:
            change = change._replace(fixed_counts=fixed, buffer_counts=frozenset(reductions.buffer_counts(events)))
        if has_pile:
            change = change._replace(lasting=())
        try:
            longer = LongerRuns(events, starts, size, self._recording.notes.shapes, extents, change)
        except NotTracedError as reason:
            return _not_replayed(str(reason))
        # More room can end a run too: the cap makes the allocator flush its cache before anything pins it.
        fits_real_room = self._replayer().serve(events, self._real_room) is not None
        repeats = (self._replayer().serve(one, self._validation_room) for one in (events, allocations.events))
        if not fits_real_room and not any(repeats):
            return _not_replayed("a replay does not repeat the trial, as with CUDA graphs")
        if not self._request.validation:
            return Replayed(forecast=self._forecast(longer, most))

        replayer = self._replayer()
        done = replayer.survive(longer.runs, size, self._longer_room) if fits_real_room else None
        if done is None:
            return Replayed(fragmented(_FRAGMENTS, self._recording), self._forecast(longer, size - 1))
        if self._retries_constantly(longer, size, replayer):
            return Replayed(fragmented(CONSTANT_RETRIES, self._recording), self._forecast(longer, size - 1))
        warning = ""
        if done < longer.runs.owed:
            warning = (
                f"The model allocates so often that only {done} of {longer.runs.owed} longer runs were replayed, "
                "so fragmentation was checked less than usual. If the shapes of your batches vary a lot, raise margin."
            )
        is_full = size > _FULL_SHARE * longer.trace.tensor_limit(self._validation_room)
        return Replayed(None, size if is_full else self._forecast(longer, most, passed=size), warning)

    def with_whole_trial(self, most: int) -> Replayed:
        """A forecast must also hold in the late phases, with the cache that the earlier ones left."""
        whole = whole_run_of(self._recording)
        most = self._largest_in(whole, most)
        opening = self.of_opening(most)
        return replace(opening, forecast=self._largest_in(whole, opening.forecast or most))

    def beside_pile(self, projection: Projection) -> Replayed:
        found = self.of_opening(self._request.forecast_up_to, has_pile=True)
        if not projection.largest:
            # The first steps say nothing of the room that a pile leaves.
            return replace(found, forecast=None) if self._request.validation and not found.failure else found
        loop, shape = projection.largest
        pile = pile_run_of(self._recording, loop, shape)
        most = found.forecast
        if pile and most:
            most = self._largest_beside(pile, most)
        size = self._request.size
        is_replayed = pile and pile.events(size) is not None
        if loop.where in projection.missing_bytes and not is_replayed:
            # Tensors of up to 1 MiB have a pool of their own.
            limit = max(self._size_with_a_block_cut_up(projection), size * MIB / shape.bytes_per_turn)
            if self._request.validation and limit < size:
                return Replayed(fragmented(_CUTS_UP, self._recording), int(_FORECAST_ROOM * limit) or None)
            most = min(most, int(_FORECAST_ROOM * limit)) if most else None
        if not self._request.validation:
            return replace(found, forecast=most)

        computed = pile if projection.missing_bytes else None
        epochs = pile_epochs_of(self._recording, loop, shape, computed)
        runs = epochs.runs()
        is_refuted = computed and self._refutes(self._replayer(), computed.events(size))
        if not found.failure and not is_refuted and self._replayer().survive(runs, size, self._real_room):
            return replace(found, forecast=self._largest_in_epochs(epochs, runs, most, passed=size))
        most = min(most or size, size - 1) if found.failure else size - 1
        if computed:
            most = self._largest_beside(computed, most)
        failure = found.failure or fragmented(_FRAGMENTS, self._recording)
        return Replayed(failure, self._largest_in_epochs(epochs, runs, most))

    def _size_with_a_block_cut_up(self, projection: Projection) -> float:
        """For a computed pile that cannot be replayed, and whose tensors come from the steps' free blocks.

        The allocator takes the smallest that will do, so it cuts up one large block at a time.
        """
        allocations = self._recording.allocations
        largest = max((count for _, count in allocations.events[min(allocations.turn_starts, default=0) :]), default=0)
        memory = self._recording.memory
        fixed = projection.fixed_pile_bytes + memory.weights_bytes + (memory.optimizer_bytes or 0)
        room = (1 - LESS_ROOM) * self._real_room - fixed
        return self._request.size * room / max(1, projection.tensor_peak_bytes + largest - fixed)

    def _largest_in_epochs(self, epochs: PileEpochs, runs: Runs, most: int | None, passed: int = 0) -> int | None:
        """Each size costs whole runs, so they lie far apart, and the first that is reached with no work left stands."""
        if not most:
            return None
        replayer = self._replayer()
        for size in stepping_down(most, _STEP_DOWN):
            if size <= _WORTH_A_FORECAST * passed:
                return passed
            if replayer.is_spent:
                return passed or size
            fits = replayer.serve(epochs.as_traced(size), self._whole_trial_room)
            if fits and replayer.survive(runs, size, int(_FORECAST_ROOM * self._real_room)):
                return size
        return None

    def _forecast(self, longer: LongerRuns, most: int | None, passed: int = 0) -> int | None:
        """The largest size up to ``most`` that should pass validation; None if the replays cannot tell."""
        if not most:
            return None
        try:
            if self._is_mixture:
                return self._largest_mixture(longer, most)
            return self._largest_size(longer, most, passed)
        except Exception:  # it only saves trials: the search does without, and validation is replayed anew
            return None

    def _largest_size(self, longer: LongerRuns, most: int, passed: int) -> int | None:
        replayer = self._replayer()
        plan_within = self._request.plan_within
        sizes: Iterable[int] = descending(min(most, longer.trace.tensor_limit(self._validation_room)))
        if plan_within:
            sizes = dict.fromkeys(plan.micro_batch_size for plan in map(plan_within, sizes) if plan)
        room = self._real_room if longer.are_alike else int(_FORECAST_ROOM * self._real_room)
        below = float(most)
        for size in sizes:
            if size > below:
                continue
            if size <= _WORTH_A_FORECAST * passed and size < most:
                return passed
            if not self._passes_own_steps(longer, size, replayer):
                continue
            # Planned sizes lie far apart, and seldom near the limit, so their longer runs are left to validation.
            if plan_within or replayer.is_spent:
                return size
            requests = replayer.requests
            if replayer.survive(longer.runs, size, room) and not self._retries_constantly(longer, size, replayer):
                return size
            below = size * (1 - min(_MOST_SKIPPED, _SKIPPED_BY_REQUEST * (replayer.requests - requests)))
        return None

    def _passes_own_steps(self, longer: LongerRuns, size: int, replayer: Replayer) -> bool:
        """Those that a validation really runs."""
        runs = [longer.as_validated(size)]
        short_size = self._recording.notes.shapes[0].last_batch(size)
        if self._recording.compilations and short_size < size:
            runs.append(longer.trace.with_tuning_step(size, short_size))
        return all(replayer.serve(events, self._validation_room) for events in runs)

    def _largest_mixture(self, longer: LongerRuns, most: int) -> int | None:
        if False not in longer.trace.scalings:  # its steps can be reordered, but not scaled
            return None
        sizes = stepping_down(int(_STEP_DOWN * self._request.size), _STEP_DOWN)
        return next((size for size in sizes if self._replayer().survive(longer.runs, size, self._longer_room)), None)

    def _largest_in(self, whole: WholeRun, most: int) -> int:
        if whole.is_too_long:
            return most
        replayer = self._replayer()
        most = min(most, whole.tensor_limit(self._whole_trial_room))
        fitting = (size for size in descending(most) if not self._refutes(replayer, whole.events(size)))
        # The trial itself has fitted. If no smaller size does, its blocks follow the size in a way that is not seen.
        return next(fitting, most if most <= self._request.size else min(self._request.size, most // 3))

    def _largest_beside(self, pile: PileRun, most: int) -> int | None:
        replayer = self._replayer()
        sizes = descending(pile.tensor_limit(self._whole_trial_room, most))
        return next((size for size in sizes if not self._refutes(replayer, pile.events(size))), None)

    def _refutes(self, replayer: Replayer, events: Iterable[Event] | None) -> bool:
        """Once the work is spent, nothing speaks against a size. Validation will judge it."""
        return events is not None and not replayer.is_spent and not replayer.serve(events, self._whole_trial_room)

    def _retries_constantly(self, longer: LongerRuns, size: int, replayer: Replayer) -> bool:
        def retries_in(steps: int) -> int:
            allocator = replayer.serve(longer.trace.steady_run(size, steps), self._real_room)
            return allocator.retries if allocator else 0

        if self._is_mixture:  # which has no steady step
            return False
        settling = retries_in(3)
        return settling > 0 and retries_in(7) >= settling + 4

    def _replayer(self) -> Replayer:
        return Replayer(self._recording.allocations.rules)
