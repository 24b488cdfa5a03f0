"""What a trial saw, as plain data. Nothing here needs torch, a process or a clock."""
