"""Writing: runs of shards from parts, or again from their index."""
