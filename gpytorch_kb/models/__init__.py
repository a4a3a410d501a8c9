"""`KnownBoundaryGP`: its data, its fit, its predictions and its files."""
