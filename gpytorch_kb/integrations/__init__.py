"""Routes from other packages. Each module needs the extra of its name."""
