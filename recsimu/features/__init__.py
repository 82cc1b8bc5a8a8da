"""Item embeddings, the exposure model and the history encoder."""

import torch

# Freeing one large allocation raises glibc's dynamic mmap threshold to that size. Otherwise it maps and unmaps every
# batch's temporaries, and the page faults cost as much as the arithmetic.
torch.empty(31 << 20, dtype=torch.uint8)
