"""How a long job reports."""

from collections.abc import Callable

Progress = Callable[[int, int], object]
"""Called with how many more radiographs or training steps are finished, and how many there are in all."""
