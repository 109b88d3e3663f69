"""Plumbing that every other package shares: errors, files, the cache, progress and limits."""
