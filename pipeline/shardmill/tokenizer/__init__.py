"""Tokenizers: the pattern compiler, the kernels, the trainers, import and export. Knows no Ray and no shards."""
