"""Ops that go along an axis in order: running sums and sorting."""
