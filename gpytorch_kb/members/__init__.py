"""One GP of an average is a `Member`, made of typed parts. Each kind of part has a file of its own."""
