"""Thin GPyTorch modules over the algebra, and their link to BoTorch's transforms."""
