"""Synthetic environments with known dynamics, which give the ground truth for a simulator fitted on their logs."""
