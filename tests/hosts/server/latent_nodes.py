"""Nodes and a route for the tests' ComfyUI. The small checkpoint has no text encoder and no VAE."""

import copy

import execution
import torch
from aiohttp import web
from comfy_execution.graph import DynamicPrompt
from server import PromptServer


class SeededPrompt:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"seed": ("INT",)}}

    def run(self, seed):
        return ([[torch.randn(1, 77, 768, generator=torch.Generator().manual_seed(seed)), {}]],)


class ShowLatent:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def run(self, latent):
        return {"ui": {"latent": latent["samples"].tolist()}}


NODE_CLASS_MAPPINGS = {"SeededPrompt": SeededPrompt, "ShowLatent": ShowLatent}


@PromptServer.instance.routes.post("/tests/validate")
async def validate(request):
    """Takes a prompt as the server does, and queues nothing."""

    async def errors(prompt):
        _, error, _, by_node = await execution.validate_prompt("test", copy.deepcopy(prompt), None)
        return error and error["type"], {name: [x["type"] for x in each["errors"]] for name, each in by_node.items()}

    given = await request.json()
    prompt = PromptServer.instance.trigger_on_prompt(copy.deepcopy(given))["prompt"]
    found = {"errors_before": await errors(given["prompt"]), "errors_after": await errors(prompt)}
    return web.json_response(found | {"prompt": prompt, "saved": DynamicPrompt(prompt).get_original_prompt()})
