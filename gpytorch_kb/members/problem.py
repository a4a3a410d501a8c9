"""What the parts of a member ask about the data, to see whether they apply and where they start."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.inputs import across, column_label
from gpytorch_kb.kernels.rows import Rows, Segment, join
from gpytorch_kb.kernels.squeeze import limits_of
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import Levels
from gpytorch_kb.members.options import FitOptions, Learnt
from gpytorch_kb.processes.prior import with_known

EDGE_PROBES, EDGE_PUSH, EDGE_MARGIN = 32, 4.0, 5e-4


@dataclass(frozen=True)
class Gradients:
    """Where the slopes across the free columns lie among the rows."""

    rows: slice
    columns: list[int]


@dataclass(frozen=True)
class Problem:
    data: TrainingData
    options: FitOptions

    @property
    def learnt(self) -> Learnt:
        return self.options.learnt

    @lazy
    def variance(self) -> Tensor:
        """The output's, as the unit of every other variance."""
        return self.data.scales.width.new_tensor([self.data.scales.spread**2])

    @lazy
    def usual_lengthscale(self) -> Tensor:
        width = self.data.scales.width
        return 0.5 * math.sqrt(len(width)) * width

    @lazy
    def fixed_columns(self) -> Tensor:
        """`d` flags, for the columns that some boundary fixes."""
        fixed = torch.zeros_like(self.data.scales.width, dtype=torch.bool)
        fixed[self.data.boundaries.fixed_columns] = True
        return fixed

    @property
    def levels(self) -> Levels:
        return self.data.scales.levels

    @lazy
    def is_category(self) -> Tensor:
        """`d` flags."""
        return self.levels.categories.flags(self.data.scales.box)

    @lazy
    def has_every_category(self) -> bool:
        """Whether each level has a value among the rows, or a boundary."""
        rows = self.data.observations
        boundaries = self.data.layout.boundaries
        points = rows.points[rows.kind == 0]
        return self.levels.categories.are_all_in(torch.cat([points, *(own.project(points[:1]) for own in boundaries)]))

    @lazy
    def _may_have_limits(self) -> Tensor:
        """0 is a limit in a log input that was asked for, or that has another. Else a shifted logarithm serves."""
        may = torch.zeros_like(self.fixed_columns)
        boundaries = self.data.layout.boundaries
        may[list(self.options.log_inputs or ())] = True
        may[[column for boundary in boundaries for column, at in boundary.fixed.items() if at == math.inf]] = True
        may[[column for boundary in boundaries for column in boundary.wrt if boundary.fixed[column] == 0]] = False
        return may

    @lazy
    def _least(self) -> Tensor:
        """The box's lower end, or the least run where that end is a limit at 0."""
        lower = self.data.scales.box[0].clone()
        sites = self.data.runs.sites
        for column in {c for b in self.data.layout.boundaries for c, at in b.fixed.items() if at == 0 == lower[c]}:
            positive = sites[sites[:, column] > 0, column]
            if len(positive) > 1 and self._may_have_limits[column]:
                lower[column] = positive.min()
        return lower

    @lazy
    def logged(self) -> Tensor:
        """`d` flags for the log inputs: those asked for, or those whose runs are plainly spread over decades."""
        lower = self._least
        upper = self.data.scales.box[1]
        X = self.data.runs.sites
        if self.options.log_inputs is None:
            log_odds = (((upper - lower) / (upper / lower).log()).log() - X.log()).where(X != 0, 0.0).sum(0)
            is_spread = (lower > 0) & (log_odds > tuning.LOG_ODDS_OF_LOG_INPUT) & ~self.is_category
            return is_spread & (self.learnt.shape and not self.is_wide)
        for column in self.options.log_inputs:
            if self.is_category[column]:
                raise ValueError(f"log_inputs has {column_label(column, self.data.names)}, a category. Leave it out.")
            if lower[column] <= 0:
                raise ValueError(
                    f"log_inputs has {column_label(column, self.data.names)}, which goes down to {lower[column]:g}. "
                    'Its runs and bounds must be positive. Leave it out: log_inputs="auto" learns a shifted logarithm.'
                )
        return lower.new_tensor([column in self.options.log_inputs for column in range(len(lower))], dtype=torch.bool)

    @lazy
    def limits(self) -> Tensor:
        """As for `Squeeze`."""
        return limits_of(self.data.layout.boundaries, self.logged & self._may_have_limits)

    @lazy
    def box(self) -> Tensor:
        """The `2 x d` box over which a member's shapes are measured."""
        lower, upper = self.data.scales.box
        box = torch.stack([self._least.where(self.logged, lower), upper])
        return box + self._room(box) if self.learnt.shape and not self.data.scales.bounds_stated else box

    def _room(self, box: Tensor) -> Tensor:
        """People predict a little beyond their runs, but not across zero or a boundary."""
        lower, upper = box
        has_room = ~(self.logged | self.levels.flags(box))
        gap = tuning.PADDING_GAPS * (upper - lower) * has_room / max(len(self.data.runs.sites), 10)
        below = gap.minimum(0.9 * lower).where(lower > 0, gap)
        above = gap.minimum(-0.9 * upper).where(upper < 0, gap)
        for boundary in self.data.layout.boundaries:
            for column, at in boundary.fixed.items():
                below[column] *= at > lower[column]
                above[column] *= at < upper[column]
        return torch.stack([-below, above])

    @lazy
    def log_ratios(self) -> Tensor:
        """The logarithm of each log input's upper end over its lower end, and 0 for the other columns."""
        return (self.box[1] / self.box[0]).log().where(self.logged, 0.0)

    def to_unit(self, X: Tensor) -> Tensor:
        lower, upper = self.box
        return torch.where(self.logged, (X / lower).log() / self.log_ratios, (X - lower) / (upper - lower))

    def _sobol(self, count: int) -> Tensor:
        return SobolEngine(self.box.shape[1], scramble=True, seed=0).draw(count, dtype=torch.float64).to(self.box)

    @lazy
    def _unit_probes(self) -> Tensor:
        return self._sobol(tuning.PROBES)

    @lazy
    def _switches(self) -> dict[int, Tensor]:
        """The two levels of each column that has no others, beside a column in which every run differs."""
        levels = [column.unique() for column in self.data.runs.points.T]
        is_scattered = max(map(len, levels)) > max(tuning.LEAST_GRID_RUNS, len(self.data.runs.points) // 2)
        return {column: own for column, own in enumerate(levels) if len(own) == 2 and is_scattered}

    def _from_unit(self, unit: Tensor) -> Tensor:
        lower, upper = self.box
        points = torch.where(self.logged, lower * (upper / lower) ** unit, lower.lerp(upper, unit))
        for column, levels in self._switches.items():
            points[:, column] = levels[(unit[:, column] > 0.5).long()]
        return self.levels.from_unit(unit, points, self.box)

    def filling(self, count: int) -> Tensor:
        """Any number of points like the probes."""
        return self._from_unit(self._sobol(count))

    def _rows_at(self, unit: Tensor) -> Rows:
        return with_known([Segment(self._from_unit(unit))], self.data.boundaries)

    @lazy
    def probes(self) -> Rows:
        """Points that fill the box as the runs do."""
        return self._rows_at(self._unit_probes)

    @lazy
    def probes_and_edges(self) -> Rows:
        """The probes, then some more just inside the box's faces, where a strong warp may be wild in a thin layer."""
        pushed = 0.5 + EDGE_PUSH * (self._unit_probes[:EDGE_PROBES] - 0.5)
        return self._rows_at(torch.cat([self._unit_probes, pushed.clamp(EDGE_MARGIN, 1 - EDGE_MARGIN)]))

    @lazy
    def _values_on_edges(self) -> Tensor:
        """The boundaries' values with some probes pushed out to the bounds, where a sign is likeliest to change."""
        bounds = self.data.scales.bounds
        points = self.probes[0].points[:EDGE_PROBES]
        try:
            return self.data.boundaries.known(bounds.mean(0).lerp(points, EDGE_PUSH).clamp(*bounds), ()).flatten(-2)
        except ValueError:  # A function need not be finite right on them.
            return points.new_empty(0)

    def known_values(self, rows: Observations) -> tuple[Tensor, Tensor]:
        """The `... x n x J` values at the projections of the rows and the probes, and those on the edges."""
        layout = self.data.layout
        probes = self.probes[0]
        if layout.boundaries and layout.level is None:
            jets = [self.data.boundaries.jet(segment.points, segment.known) for segment in (rows.rows[0], probes)]
            return join([jet.values(())[..., 1:] for jet in jets], -2), self._values_on_edges
        return self.data.samples.levels[None, :1], probes.points.new_empty(0)

    @lazy
    def is_wide(self) -> bool:
        """Whether there are so many slopes that only the GPs that can reduce them are affordable."""
        return self.data.is_wide

    @lazy
    def is_transformable(self) -> bool:
        """Whether every row is a value, or a slope beside its value, and nothing else is stated in raw units."""
        rows = self.data.observations
        sloped = any(boundary.wrt for boundary in self.data.layout.boundaries)
        return len(rows) > 0 and not (rows.level.isnan().any() or sloped or self.data.trend.degree < 0)

    @property
    def may_map(self) -> bool:
        """Whether the fit may choose a map of the output. A stated variance or plane is of the output itself."""
        if self.options.log_output is False or not (self.is_transformable and self.learnt.outputscale):
            return False
        # At a level that has no run, a map could flatten out and hide the doubt.
        return (self.data.stated_trend != "linear" and self.has_every_category) or bool(self.options.log_output)

    def no_logarithm(self) -> ValueError:
        """Why `log_output=True` cannot be met."""
        runs = self.data.runs
        signs = runs.values.sign()
        odd = ((signs != (1 if signs.nansum() >= 0 else -1)) & ~runs.values.isnan()).nonzero()[:, 0].tolist()
        reason = (
            "needs boundaries of the runs' sign, no trend of your own, and no derivative but train_dY beside train_Y"
        )
        if odd:
            reason = (
                f"needs outputs that all have one sign and are never zero, but the run at {runs.X[odd[0]].tolist()} "
                f"(row {odd[0]}) gave {runs.values[odd[0]]:g}"
            )
        return ValueError(
            f'log_output=True {reason}. Build the model with log_output="auto", which transforms only where it can. '
            "With that model, sequential_design resumes from its checkpoint."
        )

    @lazy
    def has_faces(self) -> bool:
        """Whether each boundary fixes a column of its own, with the box to one side of it."""
        blocks = self.data.layout.blocks
        boundaries = self.data.layout.boundaries
        if not 0 < len(boundaries) == len(blocks) <= tuning.MOST_FACES or any(len(b.fixed) > 1 for b in boundaries):
            return False
        places = [(c, at) for b in boundaries for c, at in b.fixed.items() if c not in self.levels.categories]
        return not any(self.box[0, column] < at < self.box[1, column] for column, at in places)

    @lazy
    def has_stated_noise(self) -> bool:
        return bool((self.data.fitted_observations.variance > 0).any())

    @lazy
    def has_unequal_noise(self) -> bool:
        """Variances that differ from run to run are usually estimates, and have errors of their own."""
        variance = self.data.runs.variance
        return len(variance[variance > 0].unique()) > 1

    @lazy
    def gradients(self) -> Gradients | None:
        """If there are enough to show their main directions."""
        first = 0
        for segment in self.data.observations.rows:
            if len(columns := across(segment.wrt)) > 2 and len(segment.points) > 2:
                return Gradients(slice(first, first + segment.size), list(columns))
            first += segment.size
        return None

    @property
    def has_many_slopes(self) -> bool:
        return self.gradients is not None and len(self.gradients.columns) > tuning.MANY_SLOPES

    def slopes_per_width(self, values: Tensor) -> Tensor:
        """From the `N` values of all the rows, the `n x c` gradients over the box."""
        assert self.gradients is not None
        columns = self.gradients.columns
        return values[self.gradients.rows].view(len(columns), -1).T * (self.box[1] - self.box[0])[columns]
