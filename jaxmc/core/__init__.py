"""What every sampler stands on: pytrees, spaces, traced functions and targets."""
