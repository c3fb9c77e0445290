"""Training: what to train, counting its pieces, and learning a vocabulary from the counts."""
