"""Physical simulators with a natural boundary: a plane where they have a closed form or are trivial."""
