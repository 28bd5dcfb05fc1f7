"""A graph compiled at one signature, and its runs."""
