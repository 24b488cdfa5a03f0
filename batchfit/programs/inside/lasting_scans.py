"""Which of a trial's scans are worth keeping for later searches."""

import contextlib
import pickle
from collections.abc import Mapping

_SLOW_SECONDS = 3.0  # a quicker one takes less than a start of the program


def lasting_scans(scans: Mapping[str, bytes]) -> dict[str, tuple[bytes, float]]:
    """The slow ones that were finished, without any sample's contents, and with the seconds that each took."""
    lasting = {}
    for key, pickled in scans.items():
        with contextlib.suppress(Exception):  # the user's own keys may not unpickle
            split, scan = pickle.loads(pickled)
            if scan.complete and scan.took_seconds >= _SLOW_SECONDS and (bare := scan.without_samples()):
                lasting[key] = pickle.dumps((split, bare)), scan.took_seconds
    return lasting
