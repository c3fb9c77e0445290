"""A job from start to finish: checks, resuming, the stages in order, and the manifest."""

from shardmill.job.curating import curate
from shardmill.job.running import run, run_job, train

__all__ = ["curate", "run", "run_job", "train"]
