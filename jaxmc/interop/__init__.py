"""Bridges to ArviZ, matplotlib, NumPyro and PyMC, each of which is imported only when it is used."""
