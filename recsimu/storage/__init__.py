"""Atomic writes and transactions, saved artifacts, resumable directories, output tables and S3."""
