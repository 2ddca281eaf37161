"""The only code that reads jaxprs, sets compiler options, starts threads or tests JAX's version.

It knows nothing of sampling. What it does for speed can be switched off: see `switch.plain`.
"""
