"""What differs between CPUs."""
