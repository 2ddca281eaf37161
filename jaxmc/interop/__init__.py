"""Bridges to ArviZ, matplotlib and NumPyro, each of which is imported only when it is used."""
