"""Markov kernels: one file for each algorithm, over one contract and one accept routine."""
