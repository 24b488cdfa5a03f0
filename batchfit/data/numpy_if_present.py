"""NumPy is optional in a program's own environment, as it is for torch. Where it is missing, no sample holds arrays."""

import importlib
import importlib.util
from typing import Any

numpy: Any = importlib.import_module("numpy") if importlib.util.find_spec("numpy") else None


class _Absent:
    pass


NumpyArray: Any = numpy.ndarray if numpy else _Absent
NumpyScalar: Any = numpy.generic if numpy else _Absent
