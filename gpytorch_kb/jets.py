"""A *jet* maps a derivative to its values at some fixed points. These are the product and chain rules for jets."""

import itertools
from collections.abc import Callable
from functools import cache, reduce
from operator import add
from typing import Any

from gpytorch_kb.inputs import Wrt

Jet = Callable[[Wrt], Any]


@cache
def splits(wrt: Wrt) -> list[tuple[Wrt, Wrt]]:
    """Leibniz's rule: every way to share the derivative between two factors, with repeats."""
    choices = itertools.product((True, False), repeat=len(wrt))
    return [(tuple(itertools.compress(wrt, c)), tuple(itertools.compress(wrt, [not k for k in c]))) for c in choices]


class Remembered:
    """A jet that computes each derivative once."""

    def __init__(self, jet: Jet) -> None:
        self.jet, self.found = jet, dict[Wrt, Any]()

    def __call__(self, wrt: Wrt) -> Any:
        if wrt not in self.found:
            self.found[wrt] = self.jet(wrt)
        return self.found[wrt]


def product(first: Jet, second: Jet) -> Jet:
    return Remembered(lambda wrt: reduce(add, [first(left) * second(right) for left, right in splits(wrt)]))


def compose(outer: Callable[[int], Any], inner: Jet, order: int = 0) -> Jet:
    """The `order`-th derivative of a function of one number, at `inner`. `outer` gives its derivatives there."""

    def derivative(wrt: Wrt) -> Any:
        if not wrt:
            return outer(order)
        return product(compose(outer, inner, order + 1), lambda rest: inner(wrt[:1] + rest))(wrt[1:])

    return Remembered(derivative)
