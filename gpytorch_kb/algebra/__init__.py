"""The mathematics, on plain float64 tensors: 1-D factors, conditioning on boundaries, the Gaussian solve."""
