"""A *jet* maps a derivative to its values at some fixed points. These are the product and chain rules for jets."""

import itertools
from collections.abc import Callable
from functools import cache, partial, reduce
from operator import add

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt

Jet = Callable[[Wrt], Tensor]
Derivatives = Callable[[int], Tensor]
"""Those of a function of one number, by their order, at some fixed arguments."""


@cache
def splits(wrt: Wrt) -> list[tuple[Wrt, Wrt]]:
    """Leibniz's rule: every way to share the derivative between two factors, with repeats."""
    choices = itertools.product((True, False), repeat=len(wrt))
    return [(tuple(itertools.compress(wrt, c)), tuple(itertools.compress(wrt, [not k for k in c]))) for c in choices]


class Remembered:
    """A jet that computes each derivative once."""

    def __init__(self, jet: Jet) -> None:
        self.jet = jet
        self.found = dict[Wrt, Tensor]()

    def __call__(self, wrt: Wrt) -> Tensor:
        if wrt not in self.found:
            self.found[wrt] = self.jet(wrt)
        return self.found[wrt]


def product(first: Jet, second: Jet) -> Jet:
    return Remembered(lambda wrt: reduce(add, [first(left) * second(right) for left, right in splits(wrt)]))


def compose(outer: Derivatives, inner: Jet, order: int = 0) -> Jet:
    """The `order`-th derivative of a function of one number, at `inner`. `outer` gives its derivatives there."""

    def derivative(wrt: Wrt) -> Tensor:
        if not wrt:
            return outer(order)
        return product(compose(outer, inner, order + 1), lambda rest: inner(wrt[:1] + rest))(wrt[1:])

    return Remembered(derivative)


def _slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


def derivatives_of(function: Callable[[Tensor], Tensor], x: Tensor) -> Derivatives:
    """By autograd, for a function that acts on each entry alone."""

    def derivative(order: int) -> Tensor:
        differentiated = function
        for _ in range(order):
            differentiated = partial(_slope, differentiated)
        return differentiated(x.contiguous())

    return derivative
