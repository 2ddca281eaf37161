"""What a check is, what it finds, and how that is put into words. The checks themselves are in checks.py."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxmc.core.tree import namespace, pytree


@pytree
class Finding:
    """A check's result as data, so that it survives `jit`. `value` and `row` fill in its message."""

    found: jax.Array
    value: jax.Array
    row: jax.Array

    @staticmethod
    def of(found: Any, value: Any = 0, row: Any = 0) -> "Finding":
        xp = namespace(found, value, row)
        value = xp.where(found, value, xp.nan_to_num(value))  # a sound run holds no NaN for `jax.debug_nans` to find
        return Finding(xp.asarray(found, bool), xp.asarray(value, "float32"), xp.asarray(row, "int32"))


Findings = dict[str, Finding]


class Kind(enum.Flag):
    NOTE = enum.auto()  # shown in the summary, and no reason to distrust the run
    UNSETTLED = enum.auto()  # a problem that more burn-in may cure
    HOPELESS = enum.auto()  # a problem that ends the burn-in at once
    OTHER = enum.auto()
    PROBLEM = UNSETTLED | HOPELESS | OTHER


@dataclasses.dataclass(frozen=True)
class Check:
    """`test(evidence)` gives a `Finding`, or None where it does not apply.

    In the `message`, {value} is the finding's value, and {where} the name of its row. That is one of the monitor's
    "rows", an unconstrained "coordinate" or a "leaf" of the position, as `counts` says. {remedy} and
    {for_modes} are the advice that suits the kernel.
    """

    evidence: type
    test: Callable[[Any], Finding | None]
    message: str
    kind: Kind
    counts: str


class Checks:
    """A list of checks, in the order in which they are reported."""

    def __init__(self) -> None:
        self._checks: dict[str, Check] = {}

    def add(self, evidence: type, message: str, kind: Kind = Kind.OTHER, counts: str = "rows") -> Callable[[Any], Any]:
        """A decorator for a test of that type of `evidence`. Its name is the key in `run.problems`."""
        return lambda test: self._checks.setdefault(test.__name__, Check(evidence, test, message, kind, counts)).test

    def run(self, evidence: Any) -> Findings:
        """The findings of every check that takes this type of evidence."""
        results = {
            name: check.test(evidence) for name, check in self._checks.items() if check.evidence is type(evidence)
        }
        return {name: finding for name, finding in results.items() if finding is not None}

    def any_found(self, findings: Findings, kind: Kind) -> jax.Array:
        flags = [finding.found for name, finding in findings.items() if self._checks[name].kind & kind]
        return namespace(flags).array(flags, bool).any()

    def sentences(
        self, findings: Findings, kind: Kind, labels: Mapping[str, Callable[[int], str]], advice: Mapping[str, str]
    ) -> dict[str, str]:
        """The message of each check of that `kind` that found something. `labels` name rows, by what they count."""
        texts = {}
        for name, check in self._checks.items():
            if check.kind & kind and name in findings and (finding := findings[name]).found:
                where = labels[check.counts](int(finding.row))
                text = check.message.format(value=float(finding.value), where=where, **advice)
                texts[name] = text[0].upper() + text[1:]
        return texts
