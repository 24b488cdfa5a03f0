"""Keep trials away from the caller: shipping, worker processes, and the in-process fallback."""
