"""What `compile` gives: a graph for any number of signatures."""
