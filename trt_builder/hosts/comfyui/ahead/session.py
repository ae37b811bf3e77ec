"""One start of ComfyUI: each workflow runs once, and then the builds and tunings that this has ordered."""

import asyncio
import json
import os
import traceback
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ....compiler.process.link import Link
from ....compiler.process.request import BUILD, TUNE
from ....core.errors import BuildFailed, TRTBuilderError, first_line, summary
from ....service.jobs import FAILED, JOBS, RUNNING, Job
from .. import running
from ..prompt_graph import Prompt
from ..switch import setting
from .stages import Stages

_POLL_SECONDS = 0.1


def main(order_file: Path) -> None:
    link = Link(order_file.parent)
    try:
        order = json.loads(order_file.read_bytes())
        link.say(result=running.server().loop.run_until_complete(_work(link, **order)))
    except Exception as error:
        traceback.print_exc()
        link.say(error=summary(error))
    os._exit(0)


async def _work(link: Link, requests: dict[str, Any], tune: bool, tuned: list[str]) -> dict[str, Any]:
    """Engines that are `tuned` already are not tuned again, unless they grow."""
    store, was_on = running.store(), setting.state()["on"]
    os.environ[setting.VARIABLE] = "1"
    if not (switch := setting.state())["on"]:
        raise TRTBuilderError(switch["fixed"])
    before, ended, stages = {each.name: each.written for each in store.summaries()[0]}, list[Job](), Stages.watch()
    JOBS.on_end.append(ended.append)
    JOBS.tuning_is_held = True
    queued = {}
    for name, request in requests.items():
        link.say(running=name)
        queued[name] = await _run(name, request), stages.take()
    await _show_jobs(link, BUILD)
    settled = set(tuned) - _changed(JOBS.all(), before)
    for job in JOBS.all():
        if job.task == TUNE and (not tune or job.name in settled):
            job.cancel()
    JOBS.tuning_is_held = False
    await _show_jobs(link, TUNE)

    jobs, unsupported = [*ended, *JOBS.all()], {}
    for job in (job for job in jobs if job.state == FAILED):
        if not (cause := JOBS.unsupported(job.request)):
            raise BuildFailed(str(job))
        unsupported[job.request.spec.architecture.id] = cause
    workflows = {name: taken.rows(prompt, unsupported) for name, (prompt, taken) in queued.items()}
    changed = _changed(jobs, before)
    for name in changed.union(*(row["engines"] for rows in workflows.values() for row in rows)):
        store.keep(name)
    found = {"workflows": workflows, "store": str(store.home), "switch_is_on": was_on}
    return found | {"changed": sorted(changed), "tuned": [job.name for job in jobs if job.task == TUNE]}


def _changed(jobs: Collection[Job], before: dict[str, float]) -> set[str]:
    return {job.name for job in jobs if job.engine and job.engine.written != before.get(job.name)}


async def _run(name: str, request: dict[str, Any]) -> Prompt:
    """Run a workflow, and return it as the switch has made it. ComfyUI then drops its models and cached results."""
    answer = await _ask("POST", "/prompt", request)
    if answer.get("error") or answer["node_errors"]:
        raise TRTBuilderError(f"ComfyUI refuses {name}. {_refusal(answer)}")
    while not (history := await _ask("GET", "/history/{prompt_id}", prompt_id=answer["prompt_id"])):
        await asyncio.sleep(_POLL_SECONDS)
    (entry,) = history.values()
    if entry["status"]["status_str"] != "success":
        failure = dict(entry["status"]["messages"]).get("execution_error")
        where = failure and f" in node {failure['node_id']} ({failure['node_type']})"
        raise TRTBuilderError(
            f"{name} failed{where}: {first_line(failure['exception_message'])}"
            if failure
            else f"{name} was interrupted."
        )
    while True:  # ComfyUI misses the request while it tidies up after a prompt.
        await _ask("POST", "/free", {"free_memory": True})
        await asyncio.sleep(_POLL_SECONDS)
        if not running.server().prompt_queue.get_flags(reset=False):
            return entry["prompt"][2]


def _refusal(answer: dict[str, Any]) -> str:
    def said(error: dict[str, str]) -> str:
        return ": ".join(filter(None, (error["message"].rstrip("."), first_line(error["details"]))))

    nodes = answer["node_errors"].items()
    causes = [f"Node {node} ({each['class_type']}): {said(error)}." for node, each in nodes for error in each["errors"]]
    return " ".join(causes) or f"{said(answer['error'])}."


async def _ask(method: str, path: str, body: Any = None, **parts: str) -> Any:
    """Call the handler of one of the server's routes."""

    async def read() -> Any:
        return body

    handler = next(x.handler for x in running.server().routes if (x.method, x.path) == (method, path))
    response = await handler(SimpleNamespace(json=read, headers={}, match_info=parts))
    return json.loads(response.text or "{}")


async def _show_jobs(link: Link, task: str) -> None:
    """Return once no job of a task is pending."""
    while pending := [job for job in JOBS.all() if job.task == task and job.is_pending]:
        job = max(pending, key=lambda job: job.state == RUNNING)
        while True:
            link.say(job=f"{task} {job.name}", stage=job.stage, progress=job.progress * (job.state != FAILED))
            if job.state != RUNNING:
                break
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_POLL_SECONDS)
