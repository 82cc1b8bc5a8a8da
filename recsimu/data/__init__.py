"""Logs in memory: events, vocabulary, schema and splits. No file access."""
