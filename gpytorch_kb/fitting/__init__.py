"""From data to weighted members: propose them, search, assess and weigh. See docs/fitting.md."""
