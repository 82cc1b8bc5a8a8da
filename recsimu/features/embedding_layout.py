"""The columns of the item table.

unit embedding | constant 1 | item bias | popularity | session-end effect | K - 1 feedback level effects | factors

With context, the statistics before the factors continue with an item's effect and its share in each frequent context.
With outcomes, they end with its effects on each outcome: in the positive events, and in the others.
"""

import torch
from torch import Tensor

UNIT_EMBEDDING_DIM = 12
FACTOR_COUNT = 18

UNIT_EMBEDDING = slice(0, UNIT_EMBEDDING_DIM)
CONSTANT_COLUMN = UNIT_EMBEDDING_DIM
ITEM_BIAS_COLUMN = CONSTANT_COLUMN + 1
POPULARITY_COLUMN = ITEM_BIAS_COLUMN + 1
SESSION_END_COLUMN = POPULARITY_COLUMN + 1
FIRST_LEVEL_COLUMN = SESSION_END_COLUMN + 1
FACTOR_COLUMNS = slice(-FACTOR_COUNT, None)

SHORT_TERM_COLUMN_COUNT = POPULARITY_COLUMN
SHORT_TERM_COLUMNS = slice(0, SHORT_TERM_COLUMN_COUNT)
"""The columns that the decayed sums and the fatigue state accumulate."""
PROFILE_COLUMNS = slice(CONSTANT_COLUMN, None)
"""The columns that the profile averages."""
STATISTICS_COLUMNS = slice(ITEM_BIAS_COLUMN, -FACTOR_COUNT)


def compute_cosine_similarity(embeddings: Tensor, other_embeddings: Tensor) -> Tensor:
    """Return the dot products of the unit embeddings in two `(..., SHORT_TERM_COLUMN_COUNT)` tensors."""
    # Multiplying whole rows and masking the sum is four times as fast as slicing each row.
    column_mask = torch.arange(SHORT_TERM_COLUMN_COUNT, device=embeddings.device) < UNIT_EMBEDDING_DIM
    return (embeddings * other_embeddings) @ column_mask.float()
