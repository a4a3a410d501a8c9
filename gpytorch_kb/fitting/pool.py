"""The GPs that the default fit tries. All are exact on the boundaries, and each suits its own simulators."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.quasirandom import SobolEngine

from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import DIRECTIONS, NOISES, Calibration, Hyperparameter, Hyperparameters
from gpytorch_kb.fitting.search import Candidate
from gpytorch_kb.inputs import across, column_label
from gpytorch_kb.kernels.rows import Rows, Segment
from gpytorch_kb.kernels.squeeze import limits_of
from gpytorch_kb.processes.outputs import anchors_for
from gpytorch_kb.processes.prior import with_known

PROBES, FEW_LEVELS = 128, 4
MANY_SLOPES = 10
"""With gradients in more columns, lengthscales start in inverse proportion to them."""
PLAIN = NOISES | {"lengthscale", "outputscale", "error", "error_length", "reach"}
"""What even a stationary GP has. The rest is its shape."""


class FitOptions(NamedTuple):
    free: frozenset[str]
    """What the user left open: hyperparameters by name, "calibration", "kernel", and "shape" for all the rest."""
    log_inputs: tuple[int, ...] | None = None
    """Here and below, None stands for "auto"."""
    log_output: bool | None = None
    average: bool = True
    doubted: frozenset[str] = frozenset()
    """Which of the `NOISES` are to be tested for."""


class Recipe(NamedTuple):
    kernel: str
    warp: bool = False
    growth: bool = False
    plane: bool = False
    output: str = ""
    """Either "power", for a Box-Cox transform whose power is learnt, or "log"."""
    rotated: bool = False
    departure: str = ""
    """Either "any", "one sign", or "detached", in which the faces' values fade within a layer."""


RECIPES = {
    "warped, with a plane": Recipe("multiquadric", warp=True, growth=True, plane=True),
    "warped, transformed": Recipe("multiquadric", warp=True, growth=True, output="power"),
    "transformed": Recipe("multiquadric", output="power"),
    "rough": Recipe("radial_matern52"),
    "additive": Recipe("anova", warp=True, plane=True),
    "departure": Recipe("multiquadric", warp=True, growth=True, output="power", departure="any"),
    "additive departure of the log": Recipe("anova", warp=True, output="log", departure="any"),
    "detached": Recipe("multiquadric", warp=True, growth=True, departure="detached"),
    "log departure": Recipe("multiquadric", warp=True, growth=True, departure="one sign"),
    "log departure of the log": Recipe("multiquadric", warp=True, growth=True, output="log", departure="one sign"),
    "rotated": Recipe("multiquadric", rotated=True),
    "rotated, transformed": Recipe("multiquadric", output="power", rotated=True),
}
"""The first is the one against which noise is tested."""


def on_edges(points: Tensor, data: TrainingData) -> Tensor:
    """The boundaries' values with some of the points pushed out to the bounds, where a sign is likeliest to change."""
    if data.layout.level is not None:
        return points.new_empty(0)
    pushed = data.scales.bounds.mean(0).lerp(points[:32], 4.0).clamp(*data.scales.bounds)
    try:
        return data.boundaries.known(pushed, ()).flatten(-2)
    except ValueError:  # It need not be finite right on them.
        return points.new_empty(0)


class Pool:
    def __init__(self, data: TrainingData, options: FitOptions, declared: Mapping[str, Hyperparameter]) -> None:
        self.data, self.options, self.declared, self.box = data, options, declared, data.scales.box
        self.logged = self._logged()
        self.limits = limits_of(data.layout.boundaries, self.logged & self._may_have_limits)
        self.box = torch.stack([self._least.where(self.logged, self.box[0]), self.box[1]])
        if "shape" in options.free and not data.scales.bounds_stated:
            self.box = self._padded()
        self.log_stretch = (self.box[1] / self.box[0]).log().where(self.logged, 0.0)

    @cached_property
    def _may_have_limits(self) -> Tensor:
        """0 is a limit in a log input that was asked for, or that has another. Else a shifted logarithm serves."""
        may, boundaries = torch.zeros_like(self.box[0], dtype=torch.bool), self.data.layout.boundaries
        may[
            [*(self.options.log_inputs or ()), *(c for b in boundaries for c, at in b.fixed.items() if at == math.inf)]
        ] = True
        may[[column for boundary in boundaries for column in boundary.wrt if boundary.fixed[column] == 0]] = False
        return may

    @cached_property
    def _least(self) -> Tensor:
        """The box's lower end, or the least run where that end is a limit at 0."""
        lower, sites = self.data.scales.box[0].clone(), self.data.runs.sites
        for column in {c for b in self.data.layout.boundaries for c, at in b.fixed.items() if at == 0 == lower[c]}:
            if len(positive := sites[sites[:, column] > 0, column]) > 1 and self._may_have_limits[column]:
                lower[column] = positive.min()
        return lower

    def _logged(self) -> Tensor:
        """By default, the columns whose runs are e^10 times likelier under a log-uniform design than a uniform one."""
        lower, upper, X, chosen = self._least, self.box[1], self.data.runs.sites, self.options.log_inputs
        if chosen is None:
            odds = (((upper - lower) / (upper / lower).log()).log() - X.log()).where(X != 0, 0.0).sum(0)
            return (lower > 0) & (odds > 10) & ("shape" in self.options.free and not self.data.is_wide)
        for column in (column for column in chosen if lower[column] <= 0):
            raise ValueError(
                f"log_inputs has {column_label(column, self.data.names)}, which goes down to {lower[column]:g}. Its "
                'runs and bounds must be positive. Leave it out: log_inputs="auto" learns a shifted logarithm.'
            )
        return lower.new_tensor([column in chosen for column in range(len(lower))], dtype=torch.bool)

    @cached_property
    def level_spacing(self) -> Tensor:
        """For a column in which a grid of runs has very few levels, the widest gap between them. Else infinity."""
        X = self.data.runs.X.sort(0).values
        gaps = X.diff(dim=0) if len(X) >= 8 and not self.data.observations.kind.any() else X.new_zeros(1, X.shape[1])
        levels = 1 + (gaps > 0).sum(0)
        return gaps.amax(0).where((levels > 1) & (levels <= FEW_LEVELS), torch.inf)

    def _padded(self) -> Tensor:
        """People predict a little beyond their runs, so a warp's pole must not lie right beside the outermost."""
        (lower, upper), sites = self.box, self.data.runs.sites
        gap = 2 * (upper - lower) * ~self.logged / max(len(sites), 10)
        room = torch.stack(
            [-gap.minimum(0.9 * lower).where(lower > 0, gap), gap.minimum(-0.9 * upper).where(upper < 0, gap)]
        )
        for column, at in (item for boundary in self.data.layout.boundaries for item in boundary.fixed.items()):
            room[:, column] *= torch.stack([at > lower[column], at < upper[column]])
        return self.box + room

    @cached_property
    def probes(self) -> Rows:
        """Points that fill the box as the runs do."""
        unit = SobolEngine(self.box.shape[1], scramble=True, seed=0).draw(PROBES, dtype=torch.float64).to(self.box)
        lower, upper = self.box
        points = torch.where(self.logged, lower * (upper / lower) ** unit, lower.lerp(upper, unit))
        return with_known([Segment(points)], self.data.boundaries)

    @cached_property
    def transformable(self) -> bool:
        """Whether every row is a value, or a slope beside its value, and nothing else is stated in raw units."""
        rows, sloped = self.data.observations, any(boundary.wrt for boundary in self.data.layout.boundaries)
        own_trend = self.data.trend.degree < 0
        return len(rows) > 0 and not (rows.level.isnan().any() or sloped or own_trend)

    @cached_property
    def known(self) -> Tensor:
        """The boundaries' values at the projections of the runs and the probes, with a column for each projection."""
        rows, layout = self.data.observations, self.data.layout
        if layout.boundaries and layout.level is None:
            return torch.cat([segment.known(())[:, 1:] for segment in (*rows.rows[:1], *self.probes)])
        return self.data.samples.levels[None, :1]

    @cached_property
    def anchors(self) -> Tensor | None:
        """As for `BoxCox`, or None if the output has no one sign."""
        if not self.transformable:
            return None
        anchors = anchors_for(
            self.data.observations.level,
            self.known,
            self.data.samples.levels,
            on_edges(self.probes[0].points, self.data),
            bool(self.options.log_output),
        )
        return None if anchors.isnan().any() else anchors

    @property
    def has_faces(self) -> bool:
        """Whether each boundary fixes a column of its own, with the box to one side of it."""
        blocks, boundaries = self.data.layout.blocks, self.data.layout.boundaries
        if not 0 < len(boundaries) == len(blocks) <= 4 or any(len(boundary.fixed) > 1 for boundary in boundaries):
            return False
        return not any(self.box[0, c] < at < self.box[1, c] for b in boundaries for c, at in b.fixed.items())

    @property
    def _called_for(self) -> list[str]:
        errors = [each.error for each in self.data.layout.stated]
        return (
            ["error"] * ("infer" in errors)
            + ["error_length"] * any(errors)
            + ["tail", "middle"] * bool(self.limits.any())
        )

    def start(self, given: Hyperparameters, noises: frozenset[str]) -> Hyperparameters:
        """What the user fixed, and defaults for the rest."""
        free, kernel = self.options.free, "rbf" if "kernel" in self.options.free else given.kernel
        values = {name: value for name, value in given.values.items() if name not in free and "shape" not in free}
        values |= {name: given.values[name] for name in ("outputscale", "noise") if name in given.values.keys() - free}
        wanted = (free & {"lengthscale", "outputscale"}) | (noises - values.keys())
        wanted |= {"noise_growth"} if "noise" in wanted and "shape" in free else set()
        wanted |= {name for name in self.declared if name.startswith("kernel.")}
        wanted |= {name for name in self._called_for if name not in values}
        hyper = Hyperparameters(kernel, values | {name: self.declared[name].default for name in wanted}, self.box)
        if "lengthscale" in free and self.has_many_slopes:
            sizes = self._per_width(self.data.observations.values).square().mean(0).sqrt()
            sizes = (sizes / sizes.square().mean().sqrt()).nan_to_num(1.0).clamp_min(0.01)
            hyper.values["lengthscale"][cast(tuple, self.slopes)[1]] /= sizes
            hyper = hyper.updated(reach=self.box.new_ones(1))
        if "shape" not in free:
            hyper = replace(hyper, box=given.box, straight=given.straight)
        if self.limits.any() and "limits" not in hyper.values:
            hyper = replace(hyper.updated(limits=self.limits), box=self.box)
        if self.logged.any() and "stretch" not in hyper.values:
            hyper = replace(hyper.updated(stretch=self.log_stretch * (self.limits == 0)), box=self.box)
        if self.options.log_output and self.anchors is None and len(self.data.observations):
            raise ValueError(
                "log_output=True needs runs and boundaries that all have one sign and are never zero, a trend that is "
                'not given, and no derivative but train_dY beside train_Y. Leave it at "auto", which transforms only '
                "where it can."
            )
        if self.options.log_output and self.anchors is not None:
            hyper = hyper.updated(power=self.box.new_zeros(1), anchors=self.anchors)
        return hyper

    def candidate(self, hyper: Hyperparameters, warped: bool = False) -> Candidate:
        """With the entries that the search may move. `warped` says that a stretch of zero is only its start."""
        free, fixed = self.options.free, torch.zeros_like(self.logged)
        fixed[self.data.boundaries.fixed_columns] = True
        inferred = {each.slot for each in self.data.layout.stated if each.error == "infer"}
        limited = {
            "stretch": ~self.logged | (self.limits > 0),
            "tail": self.limits > 0,
            "middle": self.limits > 0,
            "error": fixed.new_tensor([slot in inferred for slot in range(self.data.scales.errors)]),
            "ridge": ~fixed | ("departure" in hyper.values),
            "approach": fixed,
            "sharpness": torch.arange(DIRECTIONS, device=fixed.device) < hyper.rank,
            "lengthscale": hyper.values.get("remainder", 0 * fixed) == 0,
        }
        searched = {}
        for name, value in hyper.values.items():
            is_plain = name in PLAIN or name.startswith("kernel.")
            is_given = (
                name in PLAIN - {"gradient_noise", "sample_noise", "reach"} and name not in free | self.options.doubted
            )
            mask = limited.get(name, torch.ones_like(value, dtype=torch.bool))
            pinned = name in ("stretch", "power") and not (value * mask).any() and not (warped and name == "stretch")
            if self.declared[name].limits and not (is_given or pinned or not (is_plain or "shape" in free)):
                searched[name] = mask
        return Candidate(replace(hyper, calibration=Calibration(), weight=1.0), searched)

    def _possible(self, recipe: Recipe, noisy: bool) -> Recipe | None:
        """The recipe, or the nearest one that the data and the options allow."""
        options, data = self.options, self.data
        may_map = options.log_output is not False and self.transformable and "outputscale" in options.free
        may_map = may_map and (data.stated_trend != "linear" or bool(options.log_output))
        if recipe.departure and not (may_map and self.has_faces and not noisy):
            if recipe.kernel != "anova":
                return None
            recipe = recipe._replace(departure="", plane=True)  # An additive log still suits a product of factors.
        if recipe.departure == "one sign" and data.trusted is not data:  # Its likelihood ignores errors.
            return None
        if recipe.kernel == "radial_matern52" and any(len(wrt) > 2 for wrt in data.orders):
            return None
        if recipe.rotated and self.slopes is None:
            return None
        if data.is_wide:  # A reduction needs a kernel that is radial, with no warp and no plane.
            recipe = recipe._replace(warp=False, growth=False, plane=False)
            if recipe.kernel == "anova" or recipe.departure not in ("", "any"):
                return None
        output = "log" if options.log_output else recipe.output * (may_map and self.anchors is not None)
        room = len(data.fitted_observations) >= 4 * (data.boundaries.dim + 1)
        projects = data.layout.level is None or len(data.layout.blocks) < 5  # A plane needs every projection.
        projects = projects and not self.limits.any()
        return recipe._replace(output=output, plane=recipe.plane and room and projects and data.stated_trend == "auto")

    def _built(self, recipe: Recipe, hyper: Hyperparameters) -> Hyperparameters | None:
        names = ["growth"] * recipe.growth + ["importance"] * (recipe.kernel == "anova")
        names += ["bend" if self.options.log_inputs == () else "stretch"] * recipe.warp
        names += ["power"] * (recipe.output == "power") + ["approach"] * (recipe.departure == "any")
        values = {name: self.declared[name].default for name in names if name not in hyper.values}
        one = self.box.new_ones(1)
        values |= {"power": 0 * one} if recipe.output == "log" else {}
        values |= {"anchors": self.anchors} if recipe.output and self.anchors is not None else {}
        values |= {"fade": one, "approach": one.expand(len(self.logged)) * 5} if recipe.departure == "detached" else {}
        values |= {"plane": one} if recipe.plane else {}
        hyper = hyper.updated(recipe.kernel, **values, departure=0 * one if recipe.departure else None)
        rows = self.data.observations
        latent = hyper.latent(rows, rows.rows, hyper.output(self.data))[0]
        if recipe.departure == "one sign":
            hyper = hyper.updated(departure=latent[rows.kind == 0].median()[None])
            latent = hyper.latent(rows, rows.rows, hyper.output(self.data))[0]
        if not math.isfinite(latent.sum()):
            return None
        if recipe.rotated:
            return self._rotated(hyper, latent)
        has_ridge = recipe.kernel == "multiquadric" and not self.data.is_wide
        return hyper.updated(ridge=self._steepest(latent, bool(recipe.departure))) if has_ridge else hyper

    @cached_property
    def slopes(self) -> tuple[slice, list[int]] | None:
        """The rows and the columns of the gradients, if there are enough to show their directions."""
        rows = self.data.observations.rows
        for number, segment in enumerate(rows):
            if len(columns := across(segment.wrt)) > 2 and len(segment.points) > 2:
                return slice(first := sum(own.size for own in rows[:number]), first + segment.size), list(columns)
        return None

    @property
    def has_many_slopes(self) -> bool:
        return self.slopes is not None and len(self.slopes[1]) > MANY_SLOPES

    def _per_width(self, values: Tensor) -> Tensor:
        rows, columns = cast(tuple, self.slopes)
        return values[rows].view(len(columns), -1).T * (self.box[1] - self.box[0])[columns]

    def _rotated(self, hyper: Hyperparameters, latent: Tensor) -> Hyperparameters:
        _, sizes, vectors = torch.linalg.svd(self._per_width(latent), full_matrices=False)
        sizes, columns, dim = (sizes / sizes[0]).nan_to_num(1.0), cast(tuple, self.slopes)[1], self.box.shape[1]
        rank = min(DIRECTIONS, int((sizes > 1e-3).sum()), len(columns) - 1, (len(sizes) + 1) // 2)
        directions, remainder = self.box.new_zeros(DIRECTIONS, dim), self.box.new_zeros(dim)
        directions[:rank, columns] = vectors[:rank]
        # What they leave of the gradients differs from run to run. That is curvature, which goes as 1 / lengthscale^2.
        left = (3 * sizes[rank:].norm().clamp_min(1e-8) / (len(columns) - rank)).sqrt()
        remainder[columns] = (self.box[1] - self.box[0])[columns] / left
        sharpness, lengthscale = (
            pad(sizes[:rank], (0, DIRECTIONS - rank), value=1.0),
            self.declared["lengthscale"].default,
        )
        shape = {"directions": directions.flatten(), "sharpness": sharpness, "remainder": remainder}
        return hyper.updated(**shape, lengthscale=lengthscale, reach=None)

    def _steepest(self, latent: Tensor, every_column: bool) -> Tensor:
        """The direction of the least-squares slope, along which a ridge starts."""
        rows, (lower, upper) = self.data.observations, self.box
        X, values = rows.sites[rows.site[rows.kind == 0]], latent[rows.kind == 0]
        unit = torch.where(self.logged, (X / lower).log() / self.log_stretch, (X - lower) / (upper - lower))
        slopes = (
            torch.linalg.pinv(unit - unit.mean(0), rtol=1e-8) @ (values - values.mean()) if len(X) else 1 + 0 * lower
        )
        slopes[[] if every_column else self.data.boundaries.fixed_columns] = 0
        return slopes / slopes.norm().clamp_min(1e-300)

    def candidates(self, start: Hyperparameters, noisy: bool) -> list[Candidate]:
        if "shape" not in self.options.free:
            smooth_enough = all(wrt.count(column) <= 2 for wrt in self.data.orders for column in wrt)
            rough = [start.updated("matern52")] * (
                "kernel" in self.options.free and smooth_enough and not self.data.is_wide
            )
            return [self.candidate(hyper) for hyper in (start, *rough)]
        recipes = filter(None, dict.fromkeys(self._possible(recipe, noisy) for recipe in RECIPES.values()))
        return [self.candidate(hyper, recipe.warp) for recipe in recipes if (hyper := self._built(recipe, start))]
