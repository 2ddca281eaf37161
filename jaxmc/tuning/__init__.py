"""Learning step sizes, metrics and trajectory lengths from a population of pilot chains."""
