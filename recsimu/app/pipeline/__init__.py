"""The stages of a run, its directory and its time budget."""
