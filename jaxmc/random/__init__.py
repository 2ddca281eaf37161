"""Counter-based random numbers for all chains at once."""
