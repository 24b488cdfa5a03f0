"""The ``batchfit`` logger. At the level INFO it gives each decision of a search, with its reason."""

import logging

logger = logging.getLogger("batchfit")
