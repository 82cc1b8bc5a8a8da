"""The training dataset, its batches, the losses and the trainer."""
