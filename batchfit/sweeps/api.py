"""``preflight``."""

import contextlib
import hashlib
import inspect
import math
import os
from dataclasses import replace
from pathlib import Path

from batchfit.core.errors import BatchFitError, InputError
from batchfit.core.files import check_writable, write_whole
from batchfit.core.schema import config_key
from batchfit.core.settings import Paths, Settings, allowed_paths, positive_int
from batchfit.core.sweep_records import Checked, Verdict
from batchfit.report import messages
from batchfit.report.preflight import Preflight
from batchfit.report.preflight_text import describe_check
from batchfit.report.progress import Progress
from batchfit.report.text import first_line
from batchfit.sweeps import analysis
from batchfit.sweeps.batch_key import find_batch_index
from batchfit.sweeps.check import Checker, Factory
from batchfit.sweeps.check_log import CheckLog
from batchfit.sweeps.executors import Executor, LocalExecutor, RayExecutor
from batchfit.sweeps.explore import Explorer
from batchfit.sweeps.formats import read_space
from batchfit.sweeps.safe_size import safe_size
from batchfit.sweeps.space import SweepSpace


def preflight(
    space: object,
    factory: Factory | str,
    *,
    batch_key: str | None = None,
    batch_size: int | None = None,
    max_configs: int = 30,
    seed: int = 0,
    device: object = None,
    memory_limit: int | str | None = None,
    margin: float | None = None,
    json_path: str | os.PathLike[str] | None = None,
    resume: bool = True,
    ray: bool | str = False,
    progress: bool = True,
    allow_writes: Paths | None = None,
) -> Preflight:
    """Find out which of a sweep's runs will fit, and give each a plan.

    Args:
        space: A W&B or Hydra file or dict, a dict of Optuna distributions, or a Ray Tune space.
        factory: ``(config) -> (model, data)`` or a dict of ``find_batch_size`` arguments; or ``"file.py:function"``.
        batch_key: The parameter that holds the batch size. Found by its name by default.
        batch_size: For a space without one. By default the loader's.
        max_configs: The most configurations to check.
        seed: Of the random sample.
        device: By default every visible GPU, one configuration on each.
        memory_limit, margin, allow_writes: As in ``find_batch_size``.
        json_path: Where to write the report after each configuration.
        resume: Whether to carry on from an interrupted check of the same sweep at ``json_path``.
        ray: True, or a cluster's address, to run the checks on Ray.
        progress: Whether to show progress on standard error.
    """
    sweep = read_space(space)
    batch_index = find_batch_index(sweep, batch_key)
    given = {name: value for name, value in (("memory_limit", memory_limit), ("margin", margin)) if value is not None}
    settings = Settings(**given)  # type: ignore[arg-type]
    allowed = allowed_paths(allow_writes)
    most = positive_int(max_configs, "max_configs")
    if not isinstance(factory, str) and not callable(factory):
        raise InputError(f"factory must be a function (config) -> (model, data), not a {type(factory).__name__}.")
    if batch_size is not None and batch_index is not None:
        raise InputError(f"batch_size is for spaces without one, and this has {sweep.parameters[batch_index].name}.")
    check_writable(json_path, "json_path")
    if json_path and isinstance(space, (str, os.PathLike)) and Path(json_path).resolve() == Path(space).resolve():
        raise InputError(f"The report would overwrite the sweep file {space}.")

    checker = Checker(
        factory,
        None if batch_index is None else sweep.parameters[batch_index].name,
        None if batch_size is None else positive_int(batch_size, "batch_size"),
        given | ({} if device is None else {"device": str(device)}) | ({"allow_writes": allowed} if allowed else {}),
    )
    count = None if math.isinf(sweep.count) else int(sweep.count)
    fingerprint = _fingerprint(sweep, checker, most, seed)
    draft = Preflight(
        None, None, [], batch_key=checker.batch_key, space_size=count, complete=False, fingerprint=fingerprint
    )
    display = Progress(progress)
    if json_path and resume:
        draft.configs.extend(_interrupted(Path(json_path), fingerprint))
        if draft.configs:
            display.say(f"resuming after {len(draft.configs)} configuration(s)")

    def save(report: Preflight) -> Preflight:
        try:
            if json_path:
                write_whole(json_path, report.to_json() + "\n")
        except InputError as error:  # a full disk must not cost what has been measured
            return replace(report, warnings=[*report.warnings, f"{messages.NOT_SAVED} {error}"])
        return report

    def on_checked(checked: Checked) -> None:
        draft.configs.append(checked)
        save(draft)
        display.say(f"{len(draft.configs)}/{min(most, count or most)} {describe_check(checked)}")

    try:
        with contextlib.closing(_executor(checker, ray)) as executor, display.doing("checking configurations"):
            log = CheckLog(sweep, checker, executor, most, on_checked, list(draft.configs))
            Explorer(log, batch_index, seed).explore()
            if not log.valid:
                # Resuming would only repeat the error, even once the factory is mended.
                save(replace(draft, verdict=Verdict.INVALID, complete=True))
                config, message = draft.configs[0].config, draft.configs[0].message
                raise InputError(f"No configuration that was tried is valid. For {config_key(config)}: {message}")
            display.say("validating one size for the whole sweep")
            safe, late = _safe_size_or_why_not(log)
            report = _conclude(draft, log, safe, batch_index, settings.margin)
    except BaseException:
        if any(checked.verdict is not Verdict.INVALID for checked in draft.configs):
            Progress(True).say(f"what was measured so far:\n{draft}")
        raise
    return save(replace(report, warnings=[*report.warnings, *late]))


def _safe_size_or_why_not(log: CheckLog) -> tuple[int | None, list[str]]:
    try:
        return safe_size(log), []
    except BatchFitError as error:
        return None, [messages.SAFE_SIZE_FAILED.format(error=first_line(str(error)))]


def _executor(checker: Checker, ray: bool | str) -> Executor:
    allowed = checker.options.get("allow_writes", [])
    if ray:
        return RayExecutor(ray if isinstance(ray, str) else None, allowed)
    from batchfit.devices import BACKENDS, resolve_device

    asked = checker.options.get("device")
    if resolve_device(asked).startswith("cuda") and asked in (None, "cuda", "gpu", "auto"):
        checker.options.pop("device", None)
        return LocalExecutor([f"cuda:{index}" for index in range(BACKENDS["cuda"].count())], allowed)
    return LocalExecutor([asked if asked and asked.startswith("cuda") else None], allowed)


def _conclude(draft: Preflight, log: CheckLog, safe: int | None, batch_index: int | None, margin: float) -> Preflight:
    valid, sweep = log.valid, log.space
    verdicts = {checked.verdict for _, checked in valid}
    verdict = next(v for v in (Verdict.DOES_NOT_FIT, Verdict.NEEDS_PLAN, Verdict.FITS) if v in verdicts)
    share, share_range = analysis.failing_share(
        valid, None if batch_index is None else sweep.parameters[batch_index], margin
    )
    effects = analysis.effects(sweep, valid, batch_index)
    return replace(
        draft,
        verdict=verdict,
        safe_micro_batch_size=None if verdict is Verdict.DOES_NOT_FIT else safe,
        configs=[checked for _, checked in log.entries.values()],
        failing_share=share,
        failing_share_range=share_range,
        effects=effects,
        complete=True,
        warnings=list(analysis.cautions(valid, effects, safe)),
    )


def _fingerprint(sweep: SweepSpace, checker: Checker, most: int, seed: int) -> str:
    """Changes with the space, the options and the text of the factory's file."""
    factory, source = checker.factory, b""
    with contextlib.suppress(OSError, TypeError):
        file = factory.rpartition(":")[0] if isinstance(factory, str) else inspect.getfile(factory)
        source = Path(file if file.endswith(".py") else file.replace(".", os.sep) + ".py").read_bytes()
    name = factory if isinstance(factory, str) else getattr(factory, "__qualname__", repr(factory))
    points = [tuple(parameter.ends[end] for parameter in sweep.parameters) for end in (0, 1)] + sweep.sample(32, "id")
    options = {key: value for key, value in checker.options.items() if key != "allow_writes"}
    parts = [name, checker.batch_key, checker.batch_size, options, most, seed]
    text = config_key({"parts": parts, "points": list(map(sweep.config, points))})
    return hashlib.sha256(text.encode() + source).hexdigest()[:16]


def _interrupted(path: Path, fingerprint: str) -> list[Checked]:
    try:
        stored = Preflight.from_json(path.read_bytes()) if path.is_file() else None
    except InputError:
        return []
    return stored.configs if stored and not stored.complete and stored.fingerprint == fingerprint else []
