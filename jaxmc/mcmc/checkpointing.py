"""Attaching a checkpoint to a run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxmc._backend.compiled import compiled
from jaxmc.checkpoint.archive import Archive
from jaxmc.checkpoint.checkpoint import Checkpoint, writes
from jaxmc.checkpoint.identity import CHOICES, Call
from jaxmc.core.layout import stack_rows
from jaxmc.core.tree import PyTree, take_chains
from jaxmc.kernels.base import Kernel
from jaxmc.mcmc.driver import Driver, HostDriver
from jaxmc.mcmc.init import Starts
from jaxmc.mcmc.job import Job


def saved_choices(path: Any) -> dict[str, int]:
    """What a saved run chose by its model's cost and its platform. It keeps those anywhere, and in any version."""
    if path is None or "identity" not in (archive := Archive(path)).names():
        return {}
    identity = archive.read("identity")
    return {name: int(identity.get(name, before)) for name, before in CHOICES.items()}


@contextlib.contextmanager
def checkpointing(path: Any, driver: Driver) -> Iterator[Callable[..., None]]:
    """Reserve the file at `path`, if there is one. Once the starts are known, call what is yielded to open it."""
    if path is None:
        yield lambda *_: None
        return
    if not isinstance(driver, HostDriver):
        raise ValueError("checkpoint writes a file, so it cannot be used inside jit or vmap.")
    archive, job = Archive(path), driver.job

    def attach(
        kernel: Kernel, starts: Starts, value: PyTree, args: Any, sizes: dict[str, Any], choices: dict[str, int]
    ) -> None:
        call = Call(
            sizes=sizes,
            padded_chains=job.plan.padded_chains,
            choices=choices,
            key_bits=driver.key_bits,
            args=args,
            init=starts.source,
            model=job.model,
            record=job.record,
            layout=job.layout,
            streaming=job.streaming,
            kernel=kernel,
            probe=probe(job, kernel, value),
        )
        driver.checkpoint = Checkpoint(archive, call, job.plan.mesh)

    with archive.reserved() if writes(job.plan.mesh) else contextlib.nullcontext():
        yield attach


@compiled(quick=True)
def probe(job: Job, kernel: Kernel, value: PyTree) -> jax.Array:
    """What is recorded, and the log-density, at a few starts."""
    target, value = job.model.target(), take_chains(value, slice(8))
    return stack_rows([*job.layout.pack(job.output(value)), kernel.height(target, kernel.start(target, value))])
