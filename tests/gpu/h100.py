"""Compiling for an H100 with no card present, and reading from XLA's program what the card would have to do.

It shows every launch, every wait by the host and the plan for memory. It shows no time.
"""

import contextlib
import dataclasses
import functools
import re
from unittest import mock

import jax
from jax.experimental import topologies

from jaxmc._backend.compiled import Compiled
from jaxmc._backend.switch import as_on_gpu
from jaxmc._backend.tracers import is_traced, staging

# NVIDIA's figures for the H100 SXM5, under the names of XLA's GpuDeviceInfoProto.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"block_dim_limit_{axis}": n for axis, n in zip("xyz", (2**31 - 1, 2**16 - 1, 2**16 - 1), strict=True)},
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_NEED_A_CARD = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
# Instructions that only name, group or wait for buffers. Any other is a kernel, a library call or a copy.
_FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier|.*-done")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = .*? ([a-z][a-z-]*)\((?:[%)]|/\*|\d+\)|.*\))")


@functools.cache
def _device():
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    config = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {card} }}'
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


@dataclasses.dataclass
class Operation:
    """A launch, or a loop or a branch with what is `inside` it."""

    name: str
    kind: str  # XLA's opcode
    scope: str  # the path of JAX's functions and named scopes that it came from
    inside: list["Operation"] = dataclasses.field(default_factory=list)
    turns: int | None = 1  # None if the host has to wait for the device to learn how many

    @property
    def launches(self):
        """Where the turns are unknown, of one turn, or of every branch once."""
        return (self.turns or 1) * sum(x.launches for x in self.inside) if self.inside else 1

    @property
    def waits(self):
        """The loops and branches in it that the host decides. Each counts once for each known turn around it."""
        return (self.turns is None) + (self.turns or 1) * sum(x.waits for x in self.inside)

    def walk(self):
        yield self
        for operation in self.inside:
            yield from operation.walk()

    def loops(self, scope):
        """The outermost loops under a `jax.named_scope`."""
        if self.kind == "while" and scope in self.scope.split("/"):
            return [self]
        return [loop for operation in self.inside for loop in operation.loops(scope)]

    def __str__(self):
        head = f"{self.name} x{self.turns or '? WAITS'}" if self.inside else f"{self.name}  {self.scope[-60:]}"
        return "\n".join([head, *(re.sub("(?m)^", "    ", str(x)) for x in self.inside)])


@dataclasses.dataclass
class Program:
    root: Operation
    memory: int  # bytes of its arguments, results and temporaries, where a donated argument counts once
    donated: int  # bytes
    text: str = dataclasses.field(repr=False)


def compile_for_h100(fn, *args):
    """`fn` under `jit`, on a GPU's path. Only the shapes and dtypes of `args` are used."""
    return _compile(jax.jit(lambda *args: fn(*args)), args, ())


@dataclasses.dataclass
class Call:
    """One of the library's programs, as a direct call ran it."""

    name: str
    jitted: object
    args: list  # with shapes in place of arrays
    static: tuple

    def compile(self):
        return _compile(self.jitted, self.args, self.static)


@contextlib.contextmanager
def direct_calls():
    """A list of the programs that are called from the host meanwhile. They take a GPU's path, and run on the CPU."""
    calls, original = [], Compiled.__call__

    def record(self, *args):
        if not (is_traced(args) or staging()):
            shapes = [x if i in self.static else jax.tree.map(_abstract, x) for i, x in enumerate(args)]
            calls.append(Call(self.fn.__name__, self.jitted(*args), shapes, self.static))
        return original(self, *args)

    with as_on_gpu(), mock.patch.object(Compiled, "__call__", record):
        yield calls


def _abstract(x):
    like = jax.typeof(x) if not isinstance(x, jax.ShapeDtypeStruct) else x
    sharding = jax.sharding.make_single_device_sharding(_device())
    return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type, sharding=sharding)


def _compile(jitted, args, static):
    shapes = [x if i in static else jax.tree.map(_abstract, x) for i, x in enumerate(args)]
    with as_on_gpu():
        compiled = jitted.trace(*shapes).lower().compile(_NEED_A_CARD)
    plan, text = compiled.memory_analysis(), compiled.as_text()
    total = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
    print(f"memory: {(total - plan.alias_size_in_bytes) / 1e9:.3g} GB")
    return Program(_parse(text), total - plan.alias_size_in_bytes, plan.alias_size_in_bytes, text)


def _parse(text):
    bodies = {
        "entry" if entry else name: body.splitlines()
        for entry, name, body in re.findall(r"(?m)^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", text)
    }

    def operations(computation):
        for line in bodies[computation]:
            name, kind = _INSTRUCTION.match(line).groups()
            scope = "".join(re.findall(r'op_name="([^"]*)"', line)[:1])
            if kind == "while":
                test, body = (re.search(rf"{part}=%([^\s,]+)", line)[1] for part in ("condition", "body"))
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                inside = [*([] if known else operations(test)), *operations(body)]  # a known count needs no test
                yield Operation(name, kind, scope, inside, int(known[1]) if known else None)
            elif kind == "conditional":
                listed = " ".join(re.findall(r"(?:branch_computations=\{[^}]*|(?:true|false)_computation=\S+)", line))
                inside = [x for branch in re.findall(r"%([^\s,]+)", listed) for x in operations(branch)]
                yield Operation(name, kind, scope, inside, None)
            elif kind == "call":
                yield from operations(re.search(r"to_apply=%([^\s,]+)", line)[1])
            elif not _FREE.fullmatch(kind):
                yield Operation(name, kind, scope)

    return Operation("program", "program", "", list(operations("entry")))
