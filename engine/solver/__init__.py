"""The training loop, its update rules, schedules and snapshots."""
