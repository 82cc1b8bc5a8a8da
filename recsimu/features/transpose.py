"""Conversion between rows of a table and the `(features, users)` layout of a batch."""

import torch
from torch import Tensor


def copy_transposed(matrix: Tensor) -> Tensor:
    """Return `matrix.T.contiguous()`. On the CPU, NumPy makes this copy twice as fast as torch."""
    if matrix.is_cpu and not matrix.requires_grad and not torch.jit.is_tracing():
        return torch.from_numpy(matrix.numpy().T.copy())
    return matrix.T.contiguous()
