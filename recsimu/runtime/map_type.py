"""The type of a parallel map. Library code that accepts one imports it from here, and so depends on no Ray."""

from collections.abc import Callable, Sequence
from typing import Any

type ParallelMap = Callable[[Callable[[Any, Any], Any], Sequence[Any], Any], list[Any]]
"""Maps `(function, jobs, shared)` to `[function(shared, job) for job in jobs]`, which it may compute on other nodes."""
