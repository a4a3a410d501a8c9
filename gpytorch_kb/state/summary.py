"""What a fit chose, in a few plain lines."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpytorch_kb.inputs import column_label
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.process import Process
from gpytorch_kb.state.shared import SharedGroup
from gpytorch_kb.state.state import State

MOST_PICKED = 50
"""With more inputs, their shares come from the slopes."""
MOST_GROUPS, MOST_INPUTS, LEAST_SHARE = 12, 8, 0.005
TRUSTING_WEIGHT = 0.2
"""If members with less weight use a doubted boundary, it is reported as no help."""

Line = tuple[str, str]


def _count(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _described(member: Member, problem: Problem) -> str:
    return ", ".join(dict.fromkeys(filter(None, (part.describe(problem) for part in member.parts))))


def _errors(members: list[Member], problem: Problem) -> Iterator[str]:
    trusting = [member for member in members if member.distrust is None]
    data = problem.data
    for known in (known for known in data.layout.stated if known.error):
        place = (
            ", ".join(f"{column_label(c, data.names)} = {problem.levels.label(c, at)}" for c, at in known.fixed.items())
            or "samples"
        )
        users = members if known in data.layout.samples else trusting
        if known.error != "infer":
            yield f"{place}: standard deviation {known.error:.2g}, stated"
        elif (weight := sum(member.weight for member in users)) < TRUSTING_WEIGHT:
            yield f"{place}: the runs are predicted better without it"
        else:
            variance = sum(m.weight * m.error_sizes(m.calibration.variance_factor).variance(known) for m in users)
            yield f"{place}: standard deviation up to about {(variance / weight) ** 0.5:.2g}, inferred"


def _shares(process: Process, points: Tensor, width: Tensor) -> Tensor:
    """Each input's total Sobol index under the mean, by Jansen's estimator."""
    if points.shape[1] > MOST_PICKED:  # Mean squared slopes are nearly in proportion, and take one pass.
        with torch.inference_mode(False), torch.enable_grad():
            at = points[:32].clone().requires_grad_()
            slopes = torch.autograd.grad(process.at([Segment(at)]).mean.sum(), at)[0] * width
        return normalize(slopes.square().mean(0), 1, 0, 1e-300)
    base = process.at([Segment(points)]).mean
    others = points.roll(1, 0)
    changes = []
    for column in torch.eye(points.shape[1], dtype=torch.bool, device=points.device):
        changes.append((process.at([Segment(torch.where(column, others, points))]).mean - base).square().mean())
    return normalize(torch.stack(changes), 1, 0, 1e-300)


def _inputs(process: Process, problem: Problem) -> Iterator[Line]:
    shares, order = _shares(process, problem.probes[0].points, problem.data.scales.width).sort(descending=True)
    pairs = zip(order[:MOST_INPUTS].tolist(), shares.tolist(), strict=False)
    if listed := [f"{column_label(c, problem.data.names)} {share:.0%}" for c, share in pairs if share >= LEAST_SHARE]:
        rest = len(shares) - len(listed)
        yield "inputs", ", ".join(listed) + (f"; {rest} more matter less" if rest else "")


def _noise(state: State, problem: Problem) -> Iterator[Line]:
    if (variance := state.new_noise().item()) > 0:
        source = "noticed in the runs" if problem.options.doubted.values else "inferred"
        text = f"standard deviation {variance**0.5:.3g}, {'stated' if problem.data.new_variance > 0 else source}"
        least, most = state.noise_at(problem.probes[0].points).sqrt().aminmax()
        yield "noise", text + (f"; it varies from {least:.2g} to {most:.2g}" if most > 1.01 * least else "")
    elif possible := state.possible_noise().item():
        yield "noise", f"none seen, so the runs are interpolated; they do not rule out about {possible**0.5:.1g}"
    else:
        yield "noise", "none: the runs are interpolated"
    if slopes := state.ensemble().noise_variance(lambda member: member.gradient_noise).item():
        relative = slopes**0.5 / problem.data.scales.spread
        yield "", f"in the gradients, {relative:.2g} of the output's spread per width of the bounds"


def _under(label: str, texts: Iterator[str]) -> list[Line]:
    return [("" if number else label, text) for number, text in enumerate(texts)]


def _of_one_output(state: State) -> list[Line]:
    problem = state.groups[0].problem
    members = state.ensemble().weighted_members()
    lines = _under("GPs", (f"{member.weight:4.0%}  {_described(member, problem)}" for member in members))
    if logged := problem.logged.nonzero()[:, 0].tolist():
        lines.append(("log inputs", ", ".join(column_label(column, problem.data.names) for column in logged)))
    lines += [*_noise(state, problem), *_inputs(state.process(), problem)]
    return lines + _under("errors", _errors(members, problem))


def _of_outputs(state: State) -> Iterator[Line]:
    for group in state.groups[:MOST_GROUPS]:
        members = group.stored.read()
        noise = state.new_noise()[group.outputs].max().sqrt().item()
        first, last = (column_label(output, state.spec.output_names, "y") for output in group.outputs[[0, -1]])
        label = first
        text = _described(members[0], group.problem)
        bound = ""
        if isinstance(group, SharedGroup):
            label = f"{first} to {last}"
            bound = "up to "
            text = f"{len(group.outputs):,} outputs that share {_count(len(members), 'GP')}"
        yield label, text + (f"; noise of standard deviation {bound}{noise:.2g}" if noise > 0 else "")
    if len(state.groups) > MOST_GROUPS:
        yield "", f"and {len(state.groups) - MOST_GROUPS} more"


def _told(state: State) -> Iterator[str]:
    runs, dim = state.runs.X.shape
    data = state.data
    sites = len(state.runs.points)
    yield _count(runs, "run") + (f" at {_count(sites, 'site')}" if sites < runs else "")
    if failed := len(state.runs.failed):
        yield f"{failed:,} failed"
    if state.output_shape:
        yield from (_count(len(state.boundaries), "boundary", "boundaries"), _count(dim, "input"))
        yield _count(state.output_shape[0], "output")
        return
    if slopes := int((data.observations.kind > 0).sum()):
        yield _count(slopes, "derivative")
    planes = sum(boundary.samples is None for boundary in data.layout.given)
    samples = data.layout.emulated_samples + sum(len(each.X) for each in data.layout.samples)
    if planes or not samples:
        yield _count(planes, "boundary", "boundaries")
    if samples:
        yield _count(samples, "boundary sample")
    yield _count(dim, "input")


@torch.no_grad()
def summary(state: State) -> str:
    title = f"KnownBoundaryGP: {', '.join(_told(state))}"
    if state.fantasies or any(group.stored.is_at_defaults for group in state.groups):
        return f"{title} ({'with fantasies' if state.fantasies else 'not fitted'})"
    lines = _of_outputs(state) if state.output_shape else _of_one_output(state)
    if state.components.suits(state.runs):
        lines = [*lines, ("blend", f"up to {state.components.shares.max():.0%} from the principal components")]
    return "\n".join([title, *(f"  {label:<11} {text}" for label, text in lines)])
