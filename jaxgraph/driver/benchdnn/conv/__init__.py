"""The `--conv` and `--deconv` drivers: a descriptor and its knobs become a graph."""
