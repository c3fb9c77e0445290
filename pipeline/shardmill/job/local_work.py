"""When one process does all the work, its parts need not travel to S3 and back."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from shardmill.job.engine_choice import BYTES_PER_TOKEN, rough_text_bytes
from shardmill.job.setting import Job
from shardmill.log import log
from shardmill.sources.inputs import Input

ROOM = 4  # times the text's bytes. Parts take at most about as many, and the size of compressed text is a guess


def keep_parts_local(job: Job, inputs: Sequence[Input]) -> None:
    """Unless the disk is too small, or an earlier run has left parts on S3."""
    work, place = job.work, job.work.local_place
    if place is None or work.is_named or not job.runner.engine.shares_memory or any(work.parts.walk(1)):
        return
    sizes = [(phase.mixture.tokens or float("inf")) * BYTES_PER_TOKEN for phase in job.phases]
    needed = ROOM * min(sum(sizes), sum(map(rough_text_bytes, inputs)))
    if any(place.walk(1)) or needed < shutil.disk_usage(place.parent.url).free:
        job.work = replace(work, has_local_parts=True)
        log.info(f"Parts that do not fit in memory wait in {place}. execution.work_dir names another place.")
