"""Ray Tune's domains, sampled by Ray itself."""

import math
from collections.abc import Mapping
from typing import Any

from batchfit.core.errors import InputError
from batchfit.sweeps.space import Parameter, Path, choice, from_draws, stepped

_DRAWS = 1000  # of a domain whose distribution Ray does not tell


def recognises(value: object) -> bool:
    if isinstance(value, Mapping):
        return list(value) == ["grid_search"]
    return any(kind.__module__ == "ray.tune.search.sample" for kind in type(value).__mro__)


def translate(path: Path, domain: Any) -> Parameter:
    name = ".".join(path)
    if isinstance(domain, Mapping) or hasattr(domain, "categories"):
        values = list(domain["grid_search"] if isinstance(domain, Mapping) else domain.categories)
        if any(map(recognises, values)):
            raise InputError(f"{name} chooses between distributions. Check each branch as a space of its own.")
        return choice(path, values)
    draws = _draws(name, domain)
    if not hasattr(domain, "lower"):
        return choice(path, draws)

    # Draws seldom reach the ends. randint leaves out its upper one; the quantized forms include it, except at q = 1.
    step = getattr(domain.get_sampler(), "q", None)
    if type(domain).__name__ == "Integer":
        step = int(step or 1)
        ends = [domain.lower, domain.upper - (step == 1)]
    else:
        ends = [end for end in (domain.lower, domain.upper) if math.isfinite(end)]
    if step is None:
        return Parameter(path, from_draws([*map(float, ends), *draws]))
    if len(ends) == 2:
        ends = [math.ceil(ends[0] / step - 1e-9) * step, math.floor(ends[1] / step + 1e-9) * step]
    return stepped(path, from_draws([*ends, *draws]), step)


def _draws(name: str, domain: Any) -> list[Any]:
    import numpy as np

    state = np.random.RandomState(0)
    try:
        draws = [domain.sample(random_state=state) for _ in range(_DRAWS)]
    except Exception as error:
        raise InputError(
            f"{name} cannot be sampled on its own ({error!r}). "
            "If it depends on other parameters, derive it in the factory."
        ) from None
    return [draw.item() if isinstance(draw, np.generic) else draw for draw in draws]
