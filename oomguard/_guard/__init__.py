"""When to act. `step` shows a step from top to bottom, and `recover` has the one retry loop."""
