"""Training a tokenizer: its sample, the counts of that, and the merges on the driver."""
