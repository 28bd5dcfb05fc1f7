"""Pure functions from graph to graph, which run before a plan is made."""
