"""Progress bars for builds and tunings."""

from contextlib import closing
from typing import Any

from ..service.jobs import Job

_LAYOUT = "{desc} {bar} {percentage:3.0f}% {elapsed}{postfix}"


class Bars:
    """Shows one job after another."""

    def __init__(self) -> None:
        self._bar: Any = None

    def show(self, job: str, stage: str, progress: float) -> None:
        from tqdm import tqdm

        if self._bar is None or self._bar.desc != job:
            self.close()
            self._bar = tqdm(total=1.0, desc=job, bar_format=_LAYOUT, mininterval=0.5, miniters=0)
        self._bar.set_postfix_str(stage, refresh=False)
        self._bar.update(progress - self._bar.n)

    def say(self, line: str) -> None:
        self.close()
        print(line, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def wait_with_bar(job: Job) -> None:
    with closing(Bars()) as bars:

        def show(job: Job) -> None:
            bars.show(f"{job.task} {job.name}", job.stage, job.progress)

        job.wait(show)
        show(job)
