"""The answer to a calibration."""

from typing import Any

import numpy as np
import torch
from scipy.stats import chi2
from torch import Tensor
from torch.distributions import Distribution

from gpytorch_kb.adapters import Outputs
from gpytorch_kb.analysis.distributions import beyond_bounds, report, within_reach
from gpytorch_kb.analysis.likelihood import Likelihood
from gpytorch_kb.analysis.measurements import Controls
from gpytorch_kb.analysis.sampler import Population
from gpytorch_kb.inputs import column_label
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.prediction import Prediction

CHECKED, PREDICTED = 256, 1024
"""How many of the samples the checks use, and the predictions."""
MOST_MEMORY = 0.5
LEAST_AGREEMENT = 0.25
"""The effective share of the samples that must be left if the emulator is taken to be exact."""
LEAST_FIT = 1e-4
"""The chance of a misfit as large as the best sample's."""


class Posterior:
    """What the observations say of the parameters. `print` summarises it, and `plotting.plot_posterior` draws it.

    Attributes:
        samples: `N x p` draws of the parameters, in the model's order of inputs. One that the prior fixes is constant.
        names: The `p` parameters' names.
        findings: Sentences that say why the answer should not be trusted, if there is a reason.
    """

    def __init__(self, model: Any, likelihood: Likelihood, population: Population) -> None:
        self._model = model
        self._likelihood = likelihood
        comparison = likelihood.comparison
        self._normal = np.random.default_rng(0).permutation(population.points)
        self._points = likelihood.prior.at(self._normal)
        found = comparison.found
        self.samples = self._points[:, comparison.parameters]
        self.levels = found.levels.on(comparison.parameters)
        self.names = tuple(column_label(column, found.names) for column in comparison.parameters)
        reached = comparison.at_controls(self._points[:CHECKED]).flatten(0, 1)
        self.findings = [
            *self._of_sampler(population),
            *self._of_fit(),
            *beyond_bounds(reached, found, "the posterior"),
        ]

    @staticmethod
    def _of_sampler(population: Population) -> list[str]:
        if population.memory <= MOST_MEMORY and population.target.heat == 1:
            return []
        return [
            "The sampler has not converged: its points hardly move, so the samples may miss part of the posterior. "
            "Compare another seed, fix a parameter that the observations cannot tell from others, or narrow the prior."
        ]

    def _of_fit(self) -> list[str]:
        """If nothing fits, only that is said, since more runs would not help."""
        likelihood = self._likelihood
        normal = likelihood.blocks(self._normal[:CHECKED])[0]
        gaps = likelihood.gaps(normal)
        errors = likelihood.errors(normal, gaps)
        if_exact = likelihood.errors(normal, gaps._replace(stddev=1e-6 * gaps.stddev))
        return self._of_misfit(gaps.mean, errors) or self._of_emulator(gaps.mean, errors, if_exact)

    def _of_misfit(self, gaps: Tensor, errors: Distribution) -> list[str]:
        comparison = self._likelihood.comparison
        count = len(comparison.observed)
        misfit, best = (2 * (errors.log_prob(0 * gaps) - errors.log_prob(gaps))).min(0)
        if not chi2.sf(misfit.item(), count) < LEAST_FIT:
            return []
        distance, worst = (gaps[best].abs() / errors.variance[best].sqrt()).max(0)
        return [
            f"No input fits the observations. At best their chi-squared is {misfit:.3g} for {count}, and "
            f"{comparison.label(int(worst))} is {distance:.2g} standard deviations off. Check their units and "
            "variance, widen the prior, or pass discrepancy=True."
        ]

    @staticmethod
    def _of_emulator(gaps: Tensor, errors: Distribution, if_exact: Distribution) -> list[str]:
        weights = (if_exact.log_prob(gaps) - errors.log_prob(gaps)).softmax(0)
        agrees = 1 / weights.square().sum() > LEAST_AGREEMENT * len(gaps)
        is_larger = (errors.variance > 2 * if_exact.variance).double().mean() > 0.5
        if agrees and not is_larger:
            return []
        return [
            "The emulator's uncertainty still dominates, so more runs would narrow this posterior. Make them with "
            "propose(model, n, goal=question)."
        ]

    def to_frame(self) -> Any:
        """The samples as a pandas data frame, with text for any levels."""
        return self.levels.to_frame(self.samples, self.names)

    def _discrepancy(self, normal: np.ndarray, controls: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        likelihood = self._likelihood
        assert likelihood.discrepancy is not None
        gaps = likelihood.gaps(normal)
        new = controls.repeat_interleave(outputs, 0), torch.arange(outputs).to(controls).repeat(len(controls))
        return likelihood.discrepancy.given(normal, likelihood.errors(normal, gaps).precision_matrix, gaps.mean, new)

    def _draws(self, controls: Tensor) -> Tensor:
        """`S x m x k`: one value of reality at each row of controls, for each of some samples."""
        comparison = self._likelihood.comparison
        outputs = Outputs(self._model)
        found = []
        generator = torch.Generator().manual_seed(0)
        size = comparison.block(len(controls) * outputs.count)
        for first in range(0, PREDICTED, size):
            some = slice(first, min(first + size, PREDICTED))
            points = comparison.at_controls(within_reach(self._points[some], comparison.found), controls)
            mean, variance = (own.reshape(len(points), -1) for own in outputs.predict(points.flatten(0, 1)))
            if self._likelihood.discrepancy is not None:
                shift, doubt = self._discrepancy(self._normal[some], controls, outputs.count)
                mean = mean + shift
                variance = variance + doubt
            found.append(mean + variance.sqrt() * torch.randn(mean.shape, generator=generator).to(mean))
        return outputs.held(torch.cat(found).view(PREDICTED, len(controls), -1))

    @outside_inference_mode
    @torch.no_grad()
    def predict(self, at: Any = None) -> Prediction:
        """The calibrated prediction, with the uncertainty of the parameters, the emulator and any discrepancy.

        Args:
            at: A table or dict of `m` new values of the control inputs. Default: those of the observations.

        Returns:
            A `Prediction` of `m` values, or `m x k`. With no control inputs it has one for each output.
        """
        comparison = self._likelihood.comparison
        controls, columns = (
            (comparison.controls, comparison.controlled)
            if at is None
            else Controls(at).among(comparison.found.names).rows(comparison.found)
        )
        if sorted(columns) != sorted(comparison.controlled):
            wanted = [column_label(column, comparison.found.names) for column in comparison.controlled]
            raise ValueError(f"at must give the same inputs as the calibration's own at did: {wanted}.")
        report(beyond_bounds(controls, comparison.found, "at"))
        draws = self._draws(controls)
        draws = draws.squeeze(-1) if columns else draws[:, 0]

        def quantiles(probabilities: Tensor) -> Tensor:
            return draws.new_tensor(np.quantile(draws.cpu().numpy(), probabilities.cpu().numpy(), 0))

        return Prediction(draws.mean(0), draws.var(0), None, np.inf, quantiles)

    def _line(self, place: int) -> str:
        values = self.samples[:, place]
        if place in self.levels.categories:
            levels, counts = values.unique(return_counts=True)
            pairs = zip(levels.tolist(), (counts / len(values)).tolist(), strict=True)
            return ", ".join(f"{self.levels.label(place, level)} {share:.0%}" for level, share in pairs)
        lower, upper = values.quantile(values.new_tensor([0.025, 0.975]))
        return f"{values.mean():<12.4g}{values.std():<12.2g}{lower:.4g} to {upper:.4g}"

    def __repr__(self) -> str:
        width = max(map(len, self.names)) + 2
        count = len(self._likelihood.comparison.observed)
        lines = [f"Posterior from {count:,} observations", f"{'':<{width}}{'mean':<12}{'deviation':<12}95% interval"]
        lines += [f"{name:<{width}}{self._line(place)}" for place, name in enumerate(self.names)]
        if discrepancy := self._likelihood.discrepancy:
            size = discrepancy.sizes_and_lengths(self._normal)[0].median()
            lines.append(f"The discrepancy's standard deviation is about {size:.1%} of the observations'.")
        return "\n".join(lines + self.findings)
