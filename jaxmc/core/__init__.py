"""What every sampler stands on: pytrees, random bits, traced functions and targets."""
