"""The pack's HTTP routes."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..trt_builder.core.errors import NoEngineFits, NoSuchJob, summary
from ..trt_builder.hosts.comfyui import running
from ..trt_builder.hosts.comfyui.panel import actions, node_texts, runs
from ..trt_builder.hosts.comfyui.switch import handler, setting
from ..trt_builder.service.jobs import JOBS

_ROUTES: dict[tuple[str, str], Callable[..., Any]] = {
    ("GET", "status"): actions.status,
    ("GET", "jobs/{id}/log"): lambda job: {"log": actions.find_job(job).log},
    ("POST", "jobs/{id}/cancel"): lambda job: actions.find_job(job).cancel(),
    ("POST", "jobs/{id}/retry"): lambda job: actions.job_row(JOBS.retry(actions.find_job(job))),
    ("POST", "jobs/clear"): lambda: JOBS.clear(running.store()),
    ("GET", "engines"): lambda: {"engines": actions.engine_rows()},
    ("POST", "switch/on"): lambda: setting.turn(True),
    ("POST", "switch/off"): lambda: setting.turn(False),
    ("POST", "check"): actions.check,
    ("POST", "measure"): actions.measure,
    ("POST", "report"): actions.report,
    ("POST", "engines/{id}/delete"): actions.delete,
    ("POST", "engines/{id}/rebuild"): lambda engine: actions.job_row(actions.rebuild(engine)),
    ("POST", "engines/{id}/tune"): lambda engine: actions.job_row(actions.tune(engine)),
}


def add_routes() -> None:
    if server := running.server():
        running.store().tidy_soon()
        JOBS.on_end.append(actions.announce)
        handler.install(server)
        runs.install(server, node_texts.log_run)
        for (method, path), action in _ROUTES.items():
            server.routes.route(method, f"/trt_builder/{path}")(_handler(action))


def _handler(action: Callable[..., Any]) -> Callable[[Any], Any]:
    async def handle(request: Any) -> Any:
        from aiohttp import web

        try:
            # These read the disk or wait for a process, which must not hold up the server.
            return web.json_response(await asyncio.to_thread(action, *request.match_info.values()) or {})
        except Exception as error:  # Measuring runs the user's model, which may raise anything.
            status = 404 if isinstance(error, NoEngineFits | NoSuchJob) else 409
            return web.json_response({"error": summary(error)}, status=status)

    return handle
