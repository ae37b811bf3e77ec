"""The pack's HTTP routes."""

from typing import Any

from ..trt_builder.build.jobs import JOBS
from ..trt_builder.hosts.comfyui import running


def add_routes() -> None:
    if server := running.server():
        server.routes.get("/trt_builder/status")(_status)


async def _status(request: Any) -> Any:
    from aiohttp import web

    jobs = [
        {"task": job.task, "engine": job.name, "state": job.state, "progress": job.progress, "text": str(job)}
        for job in JOBS.all()
    ]
    return web.json_response({"nodes": dict(running.statuses), "jobs": jobs})
