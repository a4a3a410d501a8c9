"""A number that the emulator leaves uncertain."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True, repr=False)
class Estimate:
    """One number, or one for each input or output.

    Attributes:
        mean: The best estimate.
        draws: What each of the emulator's sample paths gives, as a leading dimension. They include the sampling error.
        subject: What it is an estimate of, for printing.
    """

    mean: Tensor
    draws: Tensor
    subject: str = ""

    def interval(self, probability: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends, each shaped like `mean`."""
        if not 0 < probability < 1:
            raise ValueError(f"probability is {probability!r}. Give a number between 0 and 1, such as 0.95.")
        chances = [(1 - probability) / 2, (1 + probability) / 2]
        lower, upper = self.mean.new_tensor(np.quantile(self.draws.cpu().numpy(), chances, 0, method="weibull"))
        return lower, upper

    def texts(self) -> list[str]:
        """Each number, with its 95% interval."""
        columns = (own.flatten().tolist() for own in (self.mean, *self.interval()))
        return [f"{mean:.4g} ({lower:.4g} to {upper:.4g})" for mean, lower, upper in zip(*columns, strict=True)]

    def __repr__(self) -> str:
        texts = self.texts()
        numbers = ", ".join(texts[:6] + ["..."] * (len(texts) > 6))
        return f"{self.subject}: {numbers}" if self.subject else numbers
