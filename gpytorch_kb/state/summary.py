"""What a fit chose, in a few plain lines."""

from collections.abc import Iterator
from typing import Any

import torch

from gpytorch_kb.fitting.hyperparameters import Hyperparameters
from gpytorch_kb.inputs import column_label
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.state.current import ModelState
from gpytorch_kb.state.outputs import OutputsState

MOST_PICKED = 50
_KERNELS = {
    "rbf": "RBF",
    "anova": "nearly additive",
    "multiquadric": "inverse multiquadric",
    "radial_matern52": "Matern",
}


def _count(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _member(hyper: Hyperparameters, logged: torch.Tensor) -> str:
    values, kernel = hyper.values, hyper.kernel
    parts = [f"{_KERNELS.get(kernel, kernel)} kernel" if isinstance(kernel, str) else "your kernel"]
    if any(name in values and (values[name] * ~logged).any() for name in ("stretch", "bend", "growth")):
        parts.append("warped inputs")
    if "directions" in values:
        parts.append("along the gradients' main directions")
    if "plane" in values:
        parts.append("linear trend")
    if "power" in values:
        power = values["power"].item()
        parts.append("log output" if abs(power) < 0.05 else f"output to the power {power:.2f}")
    if "departure" in values:
        parts.append(f"{'log of the ' * bool(values['departure'].any())}departure from the boundary")
    return ", ".join(parts) + ", without the doubted boundaries" * ("sceptical" in values)


def _errors(state: ModelState) -> Iterator[str]:
    hypers = [member.hyper for member in state.members() if "error" in member.hyper.values]
    for each in (each for each in state.data.layout.stated if each.error):
        place = ", ".join(f"{column_label(c, state.data.names)} = {at:g}" for c, at in each.fixed.items()) or "samples"
        if each.error != "infer":
            yield f"{place}: standard deviation {each.error:.2g}, stated"
        elif (weight := sum(hyper.weight for hyper in hypers)) < 0.2:
            yield f"{place}: the runs are predicted better without it"
        else:
            variance = sum(h.weight * h.error_sizes(h.calibration.variance_factor).variance(each) for h in hypers)
            yield f"{place}: standard deviation up to about {(variance / weight) ** 0.5:.2g}, inferred"


def _shares(state: ModelState, points: torch.Tensor) -> torch.Tensor:
    """Each input's total Sobol index under the mean, by Jansen's estimator."""
    process, others = state.process(), points.roll(1, 0)
    if points.shape[1] > MOST_PICKED:  # Mean squared slopes are nearly in proportion, and take one pass.
        with torch.inference_mode(False), torch.enable_grad():
            at = points[:32].clone().requires_grad_()
            slopes = torch.autograd.grad(process.at([Segment(at)]).mean.sum(), at)[0] * state.data.scales.width
        return torch.nn.functional.normalize(slopes.square().mean(0), 1, 0, 1e-300)
    base, changes = process.at([Segment(points)]).mean, []
    for column in torch.eye(points.shape[1], dtype=torch.bool, device=points.device):
        changes.append((process.at([Segment(torch.where(column, others, points))]).mean - base).square().mean())
    return torch.nn.functional.normalize(torch.stack(changes), 1, 0, 1e-300)


def _of_outputs(state: OutputsState) -> str:
    (runs, count), dim = state.table.Y.shape, state.X.shape[1]
    known = [_count(runs, "run"), _count(len(state.boundaries), "boundary", "boundaries"), _count(dim, "input")]
    title, lines = f"KnownBoundaryGP: {', '.join(known)}, {_count(count, 'output')}", []
    if state.fantasies or any(g.state.fingerprint() == g.state.stored.unestimated for g in state.groups):
        return f"{title} ({'with fantasies' if state.fantasies else 'not fitted'})"
    for outputs, _, own, shared in state.groups[:12]:
        members, noise = own.stored.read(), state.new_noise()[outputs].max().sqrt().item()
        label = f"{state.label(outputs[0])} to {state.label(outputs[-1])}" if shared else state.label(outputs[0])
        logged = own.pool().logged
        text = (
            f"{len(outputs):,} outputs that share {_count(len(members), 'GP')}"
            if shared
            else _member(members[0], logged)
        )
        lines.append(
            f"  {label:<11} {text}" + f"; noise of standard deviation {'up to ' * shared}{noise:.2g}" * (noise > 0)
        )
    return "\n".join([title, *lines, *[f"  and {len(state.groups) - 12} more"] * (len(state.groups) > 12)])


@torch.no_grad()
def summary(state: Any) -> str:
    if state.output_shape:
        return _of_outputs(state)
    data, stored, dim = state.data, state.stored, state.data.boundaries.dim
    slopes = int((data.observations.kind > 0).sum())
    known = [_count(len(data.runs.X), "run"), *[_count(slopes, "derivative")] * bool(slopes)]
    planes = sum(boundary.samples is None for boundary in data.layout.given)
    samples = data.layout.emulated_samples + sum(len(each.X) for each in data.layout.samples)
    known += [_count(planes, "boundary", "boundaries")] * bool(planes or not samples)
    known += [_count(samples, "boundary sample")] * bool(samples)
    title = f"KnownBoundaryGP: {', '.join(known)}, {_count(dim, 'input')}"
    if state.fantasies or stored.fingerprint() == stored.unestimated:
        return f"{title} ({'with fantasies' if state.fantasies else 'not fitted'})"
    pool, members = state.pool(), state.members()
    lines = [
        ("GPs" * (not k), f"{m.hyper.weight:4.0%}  {_member(m.hyper, pool.logged)}") for k, m in enumerate(members)
    ]
    if pool.logged.any():
        lines.append(
            ("log inputs", ", ".join(column_label(c, data.names) for c in pool.logged.nonzero()[:, 0].tolist()))
        )
    noise = "none: the runs are interpolated"
    if (variance := state.new_noise().item()) > 0:
        source = (
            "stated"
            if data.new_variance > 0
            else "noticed in the runs"
            if "noise" in stored.options.doubted
            else "inferred"
        )
        noise = f"standard deviation {variance**0.5:.3g}, {source}"
        noise += "; it grows with the output" * bool(state.inferred("noise_growth") > 0.3)
    lines.append(("noise", noise))
    if relative := (state.inferred("gradient_noise").sqrt() / data.scales.spread).item():
        lines.append(("", f"in the gradients, {relative:.2g} of the output's spread per width of the bounds"))
    shares, order = _shares(state, pool.probes[0].points).sort(descending=True)
    listed = [
        f"{column_label(c, data.names)} {s:.0%}"
        for c, s in zip(order.tolist(), shares.tolist(), strict=True)
        if s >= 0.005
    ]
    if listed:
        lines.append(
            (
                "inputs",
                ", ".join(listed[:8]) + (f"; {dim - len(listed[:8])} more matter less" * (dim > len(listed[:8]))),
            )
        )
    lines += [("errors" * (not k), line) for k, line in enumerate(_errors(state))]
    return "\n".join([title, *(f"  {label:<12}{text}" for label, text in lines)])
