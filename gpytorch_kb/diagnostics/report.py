"""The measures of a validation, and their verdict."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from gpytorch_kb.inputs import Column, Names, column_index, column_label, require_unambiguous
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.prediction import Prediction

SHOWN = 10
RESOLUTION = 1e-8
"""Errors below this share of the outputs' size are round-off."""
GROSS, GROSS_SHARE = 5.0, 0.005
"""An error of this many standard deviations is gross. The verdict minds them once they are this share of all."""
REGION_COVERAGE = 0.8
"""A fifth of the points must be covered less than this to count. Neighbouring errors are correlated."""


@dataclass(frozen=True, repr=False)
class Report:
    """`m` predictions beside the simulator's outputs. Print it for a table and a verdict.

    Errors are prediction minus simulator, in raw units. Points that the model knows exactly, as on
    a boundary, count as covered if they agree, and are left out of the log score.

    Attributes:
        observed: The `m` outputs.
        mean: Their predictions.
        variance: The predictions' variances, without noise.
        noise: The outputs' noise variances.
        pivoted_errors: Bastos and O'Hagan's uncorrelated errors, from the most uncertain point down.
            There is one for each point that the others leave any variance. None for leave-one-out.
        inputs: The `m` values of each input, by its label.
        ends: Those of the outputs' 95% intervals, with their noise. None if they are symmetric.
    """

    observed: Tensor
    mean: Tensor
    variance: Tensor
    noise: Tensor
    degrees_of_freedom: float
    pivoted_errors: Tensor | None = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    ends: tuple[Tensor, Tensor] | None = None

    @property
    def _round_off(self) -> float:
        spread = self.observed.std(correction=0) + 1e-3 * self.observed.abs().max()
        return (RESOLUTION * spread.item()) ** 2 + 1e-300

    @property
    def _total(self) -> Prediction:
        return Prediction(self.mean, self.variance + self.noise + self._round_off, None, self.degrees_of_freedom)

    @property
    def _uncertain(self) -> Tensor:
        return (self.variance + self.noise > self._round_off) | (self.standardized_errors.abs() > 1)

    @property
    def errors(self) -> Tensor:
        """Each prediction minus its output."""
        return self.mean - self.observed

    @property
    def standardized_errors(self) -> Tensor:
        """The errors over their standard deviations. About 95% should lie within 2 of zero."""
        return self.errors / self._total.stddev

    @property
    def rmse(self) -> float:
        """The root mean square error."""
        return self.errors.square().mean().sqrt().item()

    @property
    def _covered(self) -> Tensor:
        if self.ends is None:
            return self.standardized_errors.abs() <= self._standard.ppf(0.975)
        return (self.observed - self.observed.clamp(*self.ends)).square() <= 4 * self._round_off

    @property
    def _standard(self) -> Any:
        """The SciPy distribution of a standardised error."""
        dof = self.degrees_of_freedom
        return stats.norm() if math.isinf(dof) else stats.t(dof, scale=math.sqrt(1 - 2 / dof))

    @property
    def coverage(self) -> float:
        """The share of the outputs within their 95% intervals."""
        return self._covered.double().mean().item()

    @property
    def log_score(self) -> float:
        """The mean log predictive density. Higher is better."""
        kept = self._uncertain if self._uncertain.any() else slice(None)
        z = self.standardized_errors[kept].cpu()
        return float(self._standard.logpdf(z).mean()) - self._total.stddev[kept].log().mean().item()

    @property
    def relative_error(self) -> float:
        """Stephenson's measure 3.2, the mean of |error| / |output|, over the outputs that are not zero."""
        return torch.nan_to_num((self.errors / self.observed)[self.observed != 0].abs().mean()).item()

    @property
    def mean_stddev(self) -> float:
        """Stephenson's measure 3.3, the mean standard deviation."""
        return self.variance.sqrt().mean().item()

    @property
    def mahalanobis(self) -> float | None:
        """The squared Mahalanobis distance of the errors: the sum of the squared pivoted errors."""
        return None if self.pivoted_errors is None else self.pivoted_errors.square().sum().item()

    @property
    def mahalanobis_reference(self) -> Any:
        """Its SciPy distribution if the model is right: chi-squared, or a scaled F with Student-t predictions."""
        if self.pivoted_errors is None or not (count := len(self.pivoted_errors)):
            return None
        dof = self.degrees_of_freedom
        return stats.chi2(count) if math.isinf(dof) else stats.f(count, dof, scale=count * (1 - 2 / dof))

    def _fifths(self) -> Iterator[tuple[str, Tensor]]:
        """The points at each end of each input, of the predictions, and of their uncertainty."""
        size = len(self.observed) // 5
        for label, values in (*self.inputs.items(), ("prediction", self.mean), ("stated uncertainty", self.variance)):
            if size and values.min() < values.max():
                order = values.argsort(stable=True)
                yield f"the lowest {label}", order[:size]
                yield f"the highest {label}", order[-size:]

    def _overconfidence(self) -> str:
        """How the intervals are too narrow, if they are: overall, in the tails, or in some region."""
        count = len(self.observed)
        covered = self._covered
        # Errors at nearby points are correlated, so a shortfall must be large as well as significant.
        if self.coverage < 0.88 and stats.binom.cdf(int(covered.sum()), count, 0.95) < 0.02:
            return "too many outputs miss their intervals"
        gross = int((self.standardized_errors.abs() > GROSS).sum())
        if gross >= GROSS_SHARE * count and stats.binom.sf(gross - 1, count, 2 * self._standard.sf(GROSS)) < 0.01:
            return f"{gross} of the {count} errors {'is' if gross == 1 else 'are'} over {GROSS:g} standard deviations"
        hits = {region: int(covered[points].sum()) for region, points in self._fifths()}
        if hits:
            worst = min(hits, key=hits.__getitem__)
            size = count // 5
            if hits[worst] < REGION_COVERAGE * size and stats.binom.cdf(hits[worst], size, 0.95) < 0.01 / len(hits):
                return f"of the fifth of the points with {worst}, only {hits[worst] / size:.0%} are covered"
        return ""

    @property
    def verdict(self) -> str:
        """What the marginal errors say about the intervals, in a sentence."""
        count = len(self.observed)
        z = self.standardized_errors[self._uncertain]
        if fault := self._overconfidence():
            return f"Overconfident: {fault}. Add runs where the errors are largest."
        if count >= 8 and self.rmse > 0.7 * self.observed.std(correction=0) > self._round_off**0.5:
            return "Uninformative: the emulator explains under half of the variance. Check for bad runs, or add more."
        if len(z) < 8:
            return "Too few uncertain points to judge the intervals."
        if z.square().mean() < 0.3**2:
            return "Cautious: the errors are much smaller than the intervals allow."
        return "Consistent: the errors match the stated uncertainty."

    def __repr__(self) -> str:
        rows = {
            "points": f"{len(self.observed)}",
            "RMSE": f"{self.rmse:.3g}  (the outputs' standard deviation is {self.observed.std(correction=0):.3g})",
            "95% coverage": f"{self.coverage:.1%}",
            "log score": f"{self.log_score:.2f}",
            "mean relative error": f"{self.relative_error:.3g}",
            "mean standard deviation": f"{self.mean_stddev:.3g}",
        }
        if self.noise.any():
            rows["noise added to that"] = f"{self.noise.mean().sqrt():.3g}"
        if (reference := self.mahalanobis_reference) is not None:
            low, high = reference.interval(0.95)
            rows["Mahalanobis distance"] = f"{self.mahalanobis:.4g}  (95% reference range {low:.4g} to {high:.4g})"
            if self.mahalanobis > high:
                rows[""] = "Jointly, the errors are rougher than the kernel expects. The verdict is on each alone."
        return "\n".join([*(f"{name:<25}{value}" for name, value in rows.items()), self.verdict])


@dataclass(frozen=True, repr=False)
class Reports:
    """The validation of `k` outputs. Index it, by place or name, for one output's `Report`, or print it for a table.

    The tensors are `m x k`, with NaN for an output that is missing. Measures such as `rmse` and `coverage` are over
    all the outputs.
    """

    observed: Tensor
    mean: Tensor
    variance: Tensor
    noise: Tensor
    degrees_of_freedom: float
    names: Names
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    ends: tuple[Tensor, Tensor] | None = None

    def _report(self, outputs: int | slice) -> Report:
        seen = ~self.observed[:, outputs].isnan()

        def picked(table: Tensor) -> Tensor:
            return table.expand_as(self.observed)[:, outputs][seen]

        inputs = {label: picked(values[:, None]) for label, values in self.inputs.items()}
        observed, mean, variance, noise = map(picked, (self.observed, self.mean, self.variance, self.noise))
        ends = self.ends and (picked(self.ends[0]), picked(self.ends[1]))
        return Report(observed, mean, variance, noise, self.degrees_of_freedom, None, inputs, ends)

    def __len__(self) -> int:
        return self.observed.shape[1]

    def __iter__(self) -> Iterator[Report]:
        return map(self._report, range(len(self)))

    def __getitem__(self, output: Column) -> Report:
        require_unambiguous([output], "The index", self.names)
        return self._report(column_index(output, "The index", len(self), self.names, "outputs"))

    @lazy
    def pooled(self) -> Report:
        """All the outputs as one. The inputs are left out, since a field would repeat them too often."""
        return replace(self, inputs={})._report(slice(None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.pooled, name)

    @property
    def errors(self) -> Tensor:
        return self.mean - self.observed

    @property
    def standardized_errors(self) -> Tensor:
        return self.errors.masked_scatter(~self.observed.isnan(), self.pooled.standardized_errors)

    def __repr__(self) -> str:
        spreads = (self.observed - self.observed.nanmean(0)).square().nanmean(0).sqrt()
        shown = (self.errors.square().nanmean(0).sqrt() / spreads).nan_to_num(0, 0).argsort(descending=True)[:SHOWN]
        lines = [f"{'output':<14}{'RMSE':>10}{'spread':>10}{'coverage':>10}  verdict"]
        each = {column_label(k, self.names, "y"): (self._report(k), spreads[k]) for k in shown.sort().values.tolist()}
        for label, (report, spread) in (*each.items(), ("all", (self.pooled, spreads.square().nanmean().sqrt()))):
            verdict = f"Overconfident: {fault}" if (fault := report._overconfidence()) else report.verdict.split(":")[0]
            lines.append(f"{label:<14}{report.rmse:>10.3g}{spread:>10.3g}{report.coverage:>10.0%}  {verdict}")
        title = f"The {SHOWN} least accurate of {len(self):,} outputs, for their spread:"
        return "\n".join([title, *lines] if len(self) > SHOWN else lines)
