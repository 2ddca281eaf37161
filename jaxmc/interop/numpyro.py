"""A NumPyro model as the arguments of `sample`."""

from collections.abc import Callable
from typing import Any


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """`logdensity`, `init` and `constraints` for `jaxmc.sample(key, **...)`, from `model(*args, **kwargs)`.

    A position is a dict of the latent sites, constrained. Draws, and the functions that you give to `expectation` or
    `record`, also have the deterministic sites. To start some sites elsewhere, add `| {"init": {"sigma": 2.0}}`.
    Discrete sites that are marked for enumeration are summed out, and others are sampled.

    >>> import numpyro
    >>> def model():
    ...     sigma = numpyro.sample("sigma", numpyro.distributions.HalfNormal())
    ...     numpyro.deterministic("variance", sigma**2)
    >>> sorted(jaxmc.sample(key, **jaxmc.from_numpyro(model)).draws)
    ['sigma', 'variance']
    """
    from jaxmc.interop.numpyro_model import site_model

    return site_model(model, args, kwargs).arguments()
