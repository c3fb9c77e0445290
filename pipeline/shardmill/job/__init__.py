"""A job from start to finish: checks, resuming, the stages in order, and the manifest."""

from shardmill.job.running import run, run_job, train

__all__ = ["run", "run_job", "train"]
