"""The mathematics, on plain float64 tensors: 1-D factors, conditioning on boundaries, the Gaussian solve."""

import numpy as np

# Until glibc has once freed a block this large, it returns our working arrays to the system after every step.
# Faulting them in again can add half to the time. The block is never touched, so it costs no memory.
np.empty(30_000_000, np.uint8)
