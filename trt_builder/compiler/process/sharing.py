"""Builds that need the same plan at the same time, in any process, build it once. It outlasts a killed build."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from ...store import Store, partial
from ...store.manifest import PlanRecord
from ...store.staging import StagingDir
from .request import Request
from .watchdog import patience


def built_once(task: Callable[..., PlanRecord]) -> Callable[..., PlanRecord]:
    @functools.wraps(task)
    def run(request: Request, staging: StagingDir, key: str, *arguments: Any) -> PlanRecord:
        store = Store(Path(request.home))
        with ExitStack() as stack:
            with suppress(Timeout):  # A process that is stuck must not take this one with it.
                # 256 locks serve all keys, so that their files do not pile up.
                stack.enter_context(store.lock(f"plan-{key[:2]}").acquire(patience() / 3))
            lent = None if request.again else store.lend_plan(key, staging)
            record = lent or task(request, staging, key, *arguments)
            staging.offer(record)
            with partial.keeping(store.home, request.spec.name) as kept:
                kept.offer(kept.take(record, staging.read))
            return record

    return run
