"""Record a trial's allocations, and replay them as other sizes and longer runs would make them."""
