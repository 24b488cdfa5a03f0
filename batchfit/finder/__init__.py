"""The search: propose a size, run it, conclude."""
