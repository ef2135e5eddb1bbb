"""Trains each run once, in worker processes. It depends on runs, and not on studies or `pick`."""
