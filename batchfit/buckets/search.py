"""Probe a few shapes, fit memory to them, choose the ranges, and validate their mixture."""

import math
from dataclasses import replace

import numpy as np

from batchfit.buckets.sample_cost import SampleCost, telling_shapes
from batchfit.core.errors import BatchFitError
from batchfit.core.mixture import Lengths, Mixture
from batchfit.core.records import Limit, Trial
from batchfit.core.requests import Runner, TrialReply, TrialRequest
from batchfit.data.length_ranges import SizesAt, choose_bounds, members_of
from batchfit.finder.loop import conclude, run_attempt
from batchfit.finder.room import with_room
from batchfit.finder.state import Search
from batchfit.report import buckets_text as prose
from batchfit.report.errors import error_for, nothing_fits
from batchfit.report.result import Result
from batchfit.search import next_attempt
from batchfit.search.estimate import Estimate
from batchfit.search.space import LARGEST_SIZE, Attempt, Space

_EXPECTED_FILL = 0.82  # of the cap, with tensors, when shapes change at every step
_CLOSE_ENOUGH = 1.15  # a smaller gain is not worth a validation of every range
_FIRST_STEP_DOWN, _LARGEST_STEP_DOWN = 0.1, 0.5  # of the scale, where replays give no forecast


class BucketSearch:
    """Each shape, and then the mixture, is searched on a branch. The search itself collects all their trials."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.space = search.space
        columns = list(search.facts.sample_lengths.values())
        self.lengths = np.array(columns, dtype=np.int64).reshape(len(columns), search.facts.length or 0).T

    def run(self) -> tuple[Search, Result, Mixture]:
        """A search whose sizes are the mixture's scales, from which later stages can go on, and its result."""
        # Until memory has been measured, it is taken to follow the padded length.
        tokens = 4 * _tokens(self.lengths).max()
        rough = self._bounds(lambda lengths: tokens / _tokens(lengths))
        cost = SampleCost.fit({shape: self._largest_size(shape) for shape in telling_shapes(rough)})
        mixture, scale = self._mixture(cost)
        branch, result = self._validate(mixture, scale)
        return branch, with_room(branch, result), mixture

    def _largest_size(self, shape: Lengths) -> float:
        """At which the tensors of a batch of that shape fill the cap."""
        self._search.progress.say(prose.PROBING.format(lengths=prose.describe_lengths(shape)), "dim")
        alone = Mixture((shape,), (1.0,), (LARGEST_SIZE,), LARGEST_SIZE)
        branch = self._search.branch(self.space)
        # A slope takes two sizes, however few samples there are, or are wanted.
        space = replace(self.space, ceiling=max(min(self.space.ceiling, len(self.lengths)), 2 * self.space.first))
        while attempt := next_attempt(trials := branch.trials, space):
            if attempt.size in (trial.batch_size for trial in trials) or (attempt.validation and Estimate.of(trials)):
                break
            self._run(branch, Attempt(attempt.size, attempt.reason, with_margin=True), alone)
        trials = branch.trials
        if not (fits := [trial.batch_size for trial in trials if trial.fits]):
            raise self._nothing_fits(f"For {prose.describe_lengths(shape)}:", branch)
        estimate = Estimate.of(trials)
        if not (estimate and estimate.anchor.cap_bytes):  # the device gives no figures, so the probes have bisected
            return max(fits)
        failed = (trial.batch_size for trial in trials if not trial.fits and trial.batch_size > max(fits))
        return max(max(fits), min(estimate.size_for(estimate.anchor.cap_bytes), *failed, LARGEST_SIZE))

    def _mixture(self, cost: SampleCost) -> tuple[Mixture, int]:
        """And the scale to begin at: the padded tokens in a batch of the costliest range."""
        space = self.space

        def expected(lengths: np.ndarray) -> np.ndarray:
            sizes = _EXPECTED_FILL * cost.largest_sizes(lengths) // space.multiple * space.multiple
            return np.asarray(sizes.clip(space.floor, space.ceiling))

        bounds = self._bounds(expected, by=cost.largest_sizes)
        sizes = _EXPECTED_FILL * cost.largest_sizes(np.array(bounds))
        scale = max(1, round(sizes[-1] * _tokens(np.array(bounds))[-1]))
        counts = tuple(map(len, members_of(self.lengths, bounds)))
        shares = tuple((sizes / scale).tolist())
        return Mixture(tuple(bounds), shares, counts, space.ceiling, space.floor, space.multiple), scale

    def _bounds(self, sizes_at: SizesAt, by: SizesAt | None = None) -> list[Lengths]:
        """The cheapest first, so that a sample that two ranges hold gets the larger size."""
        bounds = choose_bounds(self.lengths, sizes_at)
        while True:
            bounds.sort(key=lambda bound: (-(by or sizes_at)(np.array([bound]))[0], bound))
            held = (keys for keys in members_of(self.lengths, bounds) if len(keys))
            if (tight := [tuple(map(int, self.lengths[keys].max(axis=0))) for keys in held]) == bounds:
                return bounds
            bounds = tight

    def _validate(self, mixture: Mixture, scale: int) -> tuple[Search, Result]:
        self._search.progress.say(prose.VALIDATING.format(count=len(mixture.bounds)), "dim")
        most = [min(count + mixture.multiple, mixture.ceiling) for count in mixture.counts]
        full = math.ceil(max(size / share for size, share in zip(most, mixture.shares, strict=True)))
        reason = Limit.MAX_SIZE if mixture.ceiling < max(mixture.counts) else Limit.DATASET
        space = Space(replace(self.space.settings, multiple_of=1), 1, 1, full, reason)
        branch = self._search.branch(self.space)
        scale = min(scale, full)
        step_down = _FIRST_STEP_DOWN
        why = "by what each shape cost, that many tokens about fill the memory"
        while not (trial := self._run(branch, Attempt.validating(scale, why), mixture)).fits:
            why = f"it is a step down from {scale}, which failed"
            failed = mixture.sizes(scale)
            if failed == mixture.sizes(0):
                raise self._nothing_fits("With every range at its least size:", branch)
            scale = trial.forecast_size or int(scale * (1 - step_down))
            step_down = min(_LARGEST_STEP_DOWN, step_down * (1 if trial.forecast_size else 1.5))
            while mixture.sizes(scale) == failed:
                scale = int(scale * (1 - _FIRST_STEP_DOWN))
            scale = max(1, scale)
        # A blind step down can overshoot. One that replays chose has had the sizes between tried.
        too_large = branch.trials[-2] if len(branch.trials) > 1 else None
        while too_large and not too_large.forecast_size and too_large.batch_size > _CLOSE_ENOUGH * scale + 1:
            why = f"it lies between {scale}, which passed, and {too_large.batch_size}, which failed"
            trial = self._run(branch, Attempt.validating((scale + too_large.batch_size) // 2, why), mixture)
            scale, too_large = (trial.batch_size, too_large) if trial.fits else (scale, trial)
        branch.replies = [reply for reply in branch.replies if reply.trial.batch_size >= scale]
        result = replace(conclude(branch, space), trials=self._search.trials)
        # Below this scale, the costliest range gets no smaller.
        floor = min(scale, math.ceil(mixture.floor / mixture.shares[-1]))
        branch.space = replace(space, floor=floor, first=floor)
        branch.facts = replace(branch.facts, length=None)  # a scale is no count of samples
        branch.runner = _AtMixture(branch.runner, mixture)
        return branch, result

    def _nothing_fits(self, where: str, branch: Search) -> BatchFitError:
        error = nothing_fits(branch.replies, branch.runner.device_name, self.space.settings.margin)
        error.args = (f"{where} {error.args[0]}",)
        return error

    def _run(self, branch: Search, attempt: Attempt, mixture: Mixture) -> Trial:
        reply = run_attempt(branch, attempt, max(mixture.sizes(attempt.size)) <= self.space.floor, mixture)
        self._search.replies.append(reply)
        if reply.failure and reply.failure.is_fatal:
            raise error_for(reply.failure, self._search.trials)
        return reply.trial


class _AtMixture:
    """A runner whose every trial has these ranges."""

    def __init__(self, runner: Runner, mixture: Mixture) -> None:
        self.device_name = runner.device_name
        self.isolated = runner.isolated
        self.warnings = runner.warnings
        self._runner = runner
        self._mixture = mixture

    def run(self, request: TrialRequest) -> TrialReply:
        return self._runner.run(replace(request, mixture=self._mixture))


def _tokens(lengths: np.ndarray) -> np.ndarray:
    return np.asarray(lengths.sum(axis=1).clip(1))
