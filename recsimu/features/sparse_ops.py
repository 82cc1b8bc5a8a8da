"""Products of a sparse and a dense matrix. `embedding_bag` computes them in a third of SciPy's time."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag


class SparsityPattern:
    """The positions of a matrix's entries, in both CSR and CSC form. Each product takes the entries' values."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.shape = matrix.shape
        self.row_offsets = _to_int32_tensor(matrix.indptr)
        self.row_lengths = self.row_offsets.diff()
        self.rows = torch.repeat_interleave(self.row_lengths)
        """`(entries,)` the row of each entry, in row-major order."""
        self.columns = _to_int32_tensor(matrix.indices)
        """`(entries,)` its column."""

        entry_indices = np.arange(matrix.nnz, dtype=np.int32)
        csc_matrix = sparse.csr_array((entry_indices, matrix.indices, matrix.indptr), self.shape).tocsc()
        self._column_offsets = _to_int32_tensor(csc_matrix.indptr)
        self.column_lengths = self._column_offsets.diff()
        self._column_major_rows = _to_int32_tensor(csc_matrix.indices)
        self._column_major_order = _to_int32_tensor(csc_matrix.data)

    def to_column_major(self, row_major_values: Tensor) -> Tensor:
        return row_major_values.index_select(0, self._column_major_order)

    def matmul(self, row_major_values: Tensor, dense: Tensor) -> Tensor:
        """Return `matrix @ dense`."""
        return _sum_bags(self.columns, self.row_offsets, row_major_values, dense)

    def transposed_matmul(self, column_major_values: Tensor, dense: Tensor) -> Tensor:
        """Return `matrix.T @ dense`."""
        return _sum_bags(self._column_major_rows, self._column_offsets, column_major_values, dense)


def _sum_bags(indices: Tensor, offsets: Tensor, weights: Tensor, table: Tensor) -> Tensor:
    return embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)


def _to_int32_tensor(array: np.ndarray) -> Tensor:
    return torch.as_tensor(array, dtype=torch.int32)
