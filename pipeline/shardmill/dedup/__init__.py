"""Deduplication: a scan of everything, and the matching of its signatures."""
