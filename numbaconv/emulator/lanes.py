"""The emulator runs many threads at once, as the lanes of NumPy arrays."""

import numpy as np

WARP = 32

# Values with an axis of lanes. Where all lanes agree, that axis may have length one.
Lanes = np.ndarray
# A boolean for each lane of a wave: whether it takes part.
Mask = np.ndarray
