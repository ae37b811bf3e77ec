"""What the benchmark adds to a plain workflow, by ComfyUI's own means and with seeded weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...weights.seeded import seeded_tensor
from . import checkpoints

# A common strength of LoRA changes a weight by about a tenth.
_LORA_SCALE = 0.05
_NARROWEST = 256


def two_loras(model: Any) -> Callable[[Any, float], Any]:
    """From a model like this one and a strength, to that model with both LoRAs."""
    import comfy.sd

    files = [checkpoints.lora_weights(model.model.diffusion_model, seed, _LORA_SCALE) for seed in (5, 8)]

    def apply(model: Any, strength: float) -> Any:
        for tensors in files:
            model = comfy.sd.load_lora_for_models(model, None, tensors, strength, 0)[0]
        return model

    return apply


def with_lora(model: Any, rank: int) -> Any:
    """On each matrix of a transformer's blocks, which it changes by about a tenth."""
    import comfy.sd

    def seeded(rows: int, columns: int, scale: float, seed: int) -> Tensor:
        return (scale * columns**-0.5 * seeded_tensor((rows, columns), torch.float32, cpu, seed)).bfloat16()

    tensors, cpu = {}, torch.device("cpu")
    for path, layer in model.model.diffusion_model.named_modules():
        rows, columns = getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)
        if path.partition(".")[0].endswith(("blocks", "layers")) and min(rows, columns) >= _NARROWEST:
            tensors[f"diffusion_model.{path}.lora_down.weight"] = seeded(rank, columns, 1.0, 0)
            tensors[f"diffusion_model.{path}.lora_up.weight"] = seeded(rows, rank, 0.1, 1)
    return comfy.sd.load_lora_for_models(model, None, tensors, 1.0, 0)[0]


def with_controlnet(prompts: list[Any], config: dict[str, Any], device: torch.device) -> list[Any]:
    import comfy.controlnet

    control = comfy.controlnet.load_controlnet_state_dict(checkpoints.controlnet_weights(config, device, 4))
    control.set_cond_hint(seeded_tensor((1, 3, 512, 512), torch.float32, torch.device("cpu")))
    return [[[embedding, extras | {"control": control}] for embedding, extras in prompt] for prompt in prompts]


def with_free_u(model: Any) -> Any:
    from comfy_extras.nodes_freelunch import FreeU_V2

    return getattr(FreeU_V2(), FreeU_V2.FUNCTION)(model, 1.3, 1.4, 0.9, 0.2)[0]


def with_cross_attention_patch(model: Any) -> Any:
    clone = model.clone()
    clone.set_model_attn2_patch(lambda queries, keys, values, options: (queries, keys, 1.5 * values))
    return clone


def with_cross_attention_replaced(model: Any) -> Any:
    """As IP-Adapter does: a second attention, over a few more tokens, in every block."""
    from comfy.ldm.modules.attention import optimized_attention

    def attention(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        heads = options["n_heads"]
        return optimized_attention(q, k, v, heads) + 0.5 * optimized_attention(q, k[:, :4], v[:, :4], heads)

    clone, network = model.clone(), model.model.diffusion_model
    for side, count in (("input", len(network.input_blocks)), ("middle", 1), ("output", len(network.output_blocks))):
        for number in range(count):
            clone.set_model_attn2_replace(attention, side, number)
    return clone


def with_easy_cache(model: Any, threshold: float = 0.0) -> Any:
    """At the threshold of 0, it skips nothing."""
    from comfy_extras.nodes_easycache import EasyCacheNode

    return EasyCacheNode.execute(model, threshold, 0.15, 0.95, False).args[0]


def with_int8_attention(model: Any) -> Any:
    """None where the card cannot run it."""
    from comfy.ldm.modules import attention
    from comfy_extras import nodes_model_advanced

    node = nodes_model_advanced.ModelAttentionBackend()
    available = attention.COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE
    return getattr(node, node.FUNCTION)(model, "comfy kitchen attention")[0] if available else None


def merge_now(network: torch.nn.Module, like: Tensor) -> None:
    """Under dynamic VRAM, ComfyUI merges a LoRA into each layer only as that is first used."""
    import comfy.ops

    for layer in (layer for layer in network.modules() if hasattr(layer, "_v")):
        comfy.ops.uncast_bias_weight(layer, *comfy.ops.cast_bias_weight(layer, like, offloadable=True))
