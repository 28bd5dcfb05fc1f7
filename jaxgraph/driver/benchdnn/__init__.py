"""benchdnn's command line, knobs, batch files and descriptors, read into cases."""
