"""How a long job reports."""

import logging
from collections.abc import Callable

Progress = Callable[[int, int], object]
"""Called with how many more radiographs or training steps are finished, and how many there are in all."""

fit_log = logging.getLogger("medtta.fit")
"""Says how far a long fit has come, at INFO. No radiograph is finished meanwhile, so `Progress` has nothing to tell."""
