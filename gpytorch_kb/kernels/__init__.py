"""Product kernels: their one-column factors, warps, and the formula that conditions them on boundaries."""
