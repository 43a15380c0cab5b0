"""Everything at once, for a long time: `python -m tests.soak --seconds 600 --seed 1`."""
