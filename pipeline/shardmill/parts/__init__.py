"""Encoding: a source's units go in pools, and each task turns some of a pool into parts."""
