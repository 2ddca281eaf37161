"""Sample a costly model with JAX's persistent cache in the folder that is given, and print how often it missed."""

import sys

import jax
import numpy as np

import jaxmc

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, x = [], np.random.default_rng(0).normal(size=(5000, 2)).astype(np.float32)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
assert jaxmc.sample(jax.random.key(0), lambda b: -jax.nn.softplus(x @ b).sum(), np.zeros(2), num_chains=64).converged
print(sum(event.endswith("cache_misses") for event in events))
