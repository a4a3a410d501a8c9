"""What a model was told, apart from its runs."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from gpytorch_kb.boundaries import BoundarySamples
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.inputs import Names
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import Levels
from gpytorch_kb.state.build_group import build_group
from gpytorch_kb.state.group import Group


@dataclass(frozen=True)
class Spec:
    known: list[ForOutputs]
    names: Names
    output_names: Names
    options: dict[str, Any]
    """The keyword arguments of `build_group`."""
    noise: Tensor | str | None
    """None, "infer", or each output's variance in a further run."""
    output_bounds: Tensor
    """`2 x k`."""
    levels: Levels

    @lazy
    def reachable(self) -> Levels:
        """The levels that a point may have: the inputs' own, and those of the boundaries."""
        return self.levels.including(each.known.fixed for each in self.known)

    def of(self, output: int) -> list[ForOutputs]:
        return [each for each in self.known if each.place[output] >= 0]

    def within(self, outputs: list[int]) -> "Spec":
        """For a model of only these outputs."""
        names = self.output_names and tuple(self.output_names[output] for output in outputs)
        noise = self.noise[outputs] if isinstance(self.noise, Tensor) else self.noise
        known = [own for each in self.known if ((own := each.within(outputs)).place >= 0).any()]
        return replace(self, known=known, output_names=names, noise=noise, output_bounds=self.output_bounds[:, outputs])

    @contextmanager
    def blaming(self, output: int, runs: Runs) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if runs.Y.shape[1] > 1:
                error.add_note(
                    f"This concerns the output {self.output_names[output] if self.output_names else output!r}."
                )
            raise

    def new_variance(self, output: int) -> float | None:
        if isinstance(self.noise, Tensor):
            return self.noise[output].item()
        return None if self.noise is None else math.nan

    def group_of(self, runs: Runs, output: int, given: Mapping[str, Any] | None = None) -> Group:
        """Of one output alone. `given` holds any hyperparameters of its own."""
        boundaries = [each.of_one(output) for each in self.of(output)]
        options = {**self.options, **(given or {})}
        options |= {"output_bounds": self.output_bounds[:, output], "levels": self.levels}
        with self.blaming(output, runs):
            group = build_group(runs.of([output]), boundaries, self.names, self.new_variance(output), **options)
        return replace(group, outputs=np.array([output]), lead=output)

    def group_to_share(self, runs: Runs, output: int, given: Mapping[str, Any] | None = None) -> Group:
        """An emulator of a face is of one output, so members that are shared take samples as rows."""
        sets = sum(isinstance(each.known, BoundarySamples) for each in self.of(output))
        return self.group_of(runs, output, {"samples": [None] * sets, **(given or {})})
