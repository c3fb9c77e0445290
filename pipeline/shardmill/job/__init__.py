"""A job from start to finish: checks, resuming, the stages in order, and the manifest."""

from shardmill.job.running import run, train

__all__ = ["run", "train"]
