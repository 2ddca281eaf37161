"""A PyMC model as the arguments of `sample`."""

from typing import Any

import jax


def from_pymc(model: Any = None) -> dict[str, Any]:
    """`logdensity`, `init` and `constraints` for `jaxmc.sample(key, **...)`, as `from_numpyro` gives them.

    The model keeps its precision, which is float64 unless PyTensor's `floatX` says otherwise. Its data are read now.
    With no `model`, it is that of the enclosing `with` block.

    >>> import pymc
    >>> with pymc.Model() as model:
    ...     variance = pymc.Deterministic("variance", pymc.HalfNormal("sigma") ** 2)
    >>> sorted(jaxmc.from_pymc(model)["init"])
    ['sigma']
    """
    x64 = jax.enable_x64.get_global()
    try:
        from jaxmc.interop.pymc_model import site_model
    finally:  # importing PyTensor's JAX back end sets it for the whole process
        jax.config.update("jax_enable_x64", x64)
    return site_model(model).arguments()
