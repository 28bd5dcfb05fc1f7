"""Take a case from its graph to its result: compile, check, time and explain."""
