"""What a job leaves: the output and work folders, the manifest, the shard formats and the index."""
