"""What a trial's allocations would do at another size, or in a longer run. No torch."""
