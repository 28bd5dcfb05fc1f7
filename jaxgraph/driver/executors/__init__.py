"""Where cases run: in this process, in child processes, or on a cluster."""
