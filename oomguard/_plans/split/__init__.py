"""Run a batch in pieces. `check` finds out whether that is exact, and `passes` does it."""
