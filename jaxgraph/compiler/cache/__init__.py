"""What is compiled, kept in files for the next process."""
