"""From a JAX function to a graph. Every other way in that is no graph file goes through here."""
