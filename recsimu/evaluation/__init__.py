"""Policy rollouts and their confidence intervals, checks of a simulator against held-out events, and the verdict."""
