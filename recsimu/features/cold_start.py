"""Rows of the item table for items that are added after the fit, predicted from their features."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from recsimu.data.item_features import ItemFeatures
from recsimu.data.vocabulary import PADDING_INDEX, Vocabulary
from recsimu.features.embedding_layout import CONSTANT_COLUMN, POPULARITY_COLUMN, UNIT_EMBEDDING
from recsimu.features.item_embeddings import normalize_rows

RIDGE_DAMPING = 2.0
CATALOG_ROWS = slice(PADDING_INDEX + 1, None)


@dataclass(frozen=True, eq=False)
class ColdStartRegressor:
    """A ridge regression from an item's tokens to its row of the item table."""

    names: list[str]
    """The names of the tokens in the training features."""
    weights: np.ndarray
    """`(1 + tokens, columns)` the intercept, then each token's coefficients."""

    @classmethod
    def fit(cls, items: ItemFeatures, vocabulary: Vocabulary, table: np.ndarray) -> ColdStartRegressor:
        tokens = build_token_matrix(items, vocabulary)[CATALOG_ROWS]
        design = sparse.hstack([np.ones((tokens.shape[0], 1), np.float32), tokens], "csr")
        mean_row = table[CATALOG_ROWS].mean(0)
        targets = table[CATALOG_ROWS] - mean_row
        coefficients = [sparse.linalg.lsqr(design, column, damp=RIDGE_DAMPING, iter_lim=30)[0] for column in targets.T]
        weights = np.column_stack(coefficients).astype(np.float32)
        weights[0] += mean_row
        # Regardless of its features, a new item has no events, like an unknown one.
        fixed_columns = [CONSTANT_COLUMN, POPULARITY_COLUMN]
        weights[:, fixed_columns] = 0
        weights[0, fixed_columns] = table[PADDING_INDEX, fixed_columns]
        return cls(items.names, weights)

    def predict_embeddings(self, tokens: sparse.csr_array) -> np.ndarray:
        """From `(items, tokens)` to `(items, columns)`."""
        rows = self.weights[0] + tokens @ self.weights[1:]
        rows[:, UNIT_EMBEDDING] = normalize_rows(rows[:, UNIT_EMBEDDING])
        return rows


def build_token_matrix(items: ItemFeatures, vocabulary: Vocabulary) -> sparse.csr_array:
    """Return the binary `(items, tokens)` matrix of features, with a row for each index of `vocabulary`."""
    rows = np.repeat(vocabulary.encode_item_column(items.ids), np.diff(items.offsets))
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, items.tokens)), (len(vocabulary), len(items.names)))
