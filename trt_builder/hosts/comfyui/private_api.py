"""Every name of ComfyUI's that the pack relies on, by the feature that needs it. ComfyUI promises none of them."""

import functools
import importlib
import inspect
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.errors import NotCovered
from ...core.reasons import Code, Reason
from ...core.sources import file_of


@dataclass(frozen=True, eq=False)
class Feature:
    without: str
    """What happens if one of its names is missing, as the end of a sentence."""
    names: dict[str, str] = field(default_factory=dict)
    """By module. A function may be followed by the parameters that it requires, as in "function(first,second)"."""
    words: dict[str, str] = field(default_factory=dict)
    """Attributes of instances and keys of tables, by a module whose source has them."""
    applies_with: str = ""
    """The module that only those releases load which need the feature."""


LOADER = Feature(
    "the loaders pass every model through",
    {
        "comfy.patcher_extension": "WrappersMP.OUTER_SAMPLE WrappersMP.PREPARE_SAMPLING WrappersMP.APPLY_MODEL "
        "WrappersMP.SAMPLER_SAMPLE WrappersMP.DIFFUSION_MODEL CallbacksMP.ON_DETACH WrapperExecutor.new_class_executor",
        "comfy.model_patcher": "ModelPatcher.add_wrapper_with_key ModelPatcher.remove_wrappers_with_key "
        "ModelPatcher.add_callback_with_key ModelPatcher.remove_callbacks_with_key ModelPatcher.set_attachments "
        "ModelPatcher.get_wrappers ModelPatcher.get_additional_models_with_key ModelPatcher.get_model_object "
        "ModelPatcher.is_dynamic ModelPatcher.get_free_memory",
        "comfy.model_management": "throw_exception_if_processing_interrupted extra_reserved_memory "
        "get_torch_device vae_device",
        "comfy.ldm.modules.attention": "optimized_attention attention_pytorch",
        "comfy.ops": "cast_bias_weight disable_weight_init manual_cast",
        "comfy.conds": "CONDRegular._copy_with",
        "comfy.utils": "ProgressBar",
        "comfy.cli_args": "args.cpu args.use_pytorch_cross_attention",
    },
    {
        "comfy.model_patcher": "patches_uuid current_hooks hook_patches forced_hooks injections object_patches",
        "comfy.model_base": "memory_required manual_cast_dtype model_config latent_format c_crossattn",
        "comfy.samplers": "model_conds",
        "comfy.ops": "weight_function bias_function comfy_cast_weights",
        "comfy.ldm.modules.attention": "optimized_attention_override",
    },
)
PREFERRED_ATTENTION = Feature(
    "an attention that takes a preference runs as the host's own function",
    {"comfy.ldm.modules.attention": "ComfyAttention"},
    {"comfy.ldm.modules.attention": "preferred_attention.function"},
    applies_with="comfy.configurable",
)
SPARSE_ATTENTION = Feature(
    "the sparse attention node runs as the host's own function",
    words={"comfy_extras.nodes_sparse_attention": "_ineligible dense_reason sinks previous"},
    applies_with="comfy.configurable",
)
BYPASS_LORAS = Feature(
    "a layer with a bypass LoRA runs in PyTorch",
    {"comfy.weight_adapter.bypass": "BypassForwardHook._bypass_forward"},
    {"comfy.weight_adapter.bypass": "original_forward"},
)
UNETS = Feature(
    "UNets run in PyTorch",
    {
        "comfy.ldm.modules.diffusionmodules.openaimodel": "UNetModel._forward checkpoint forward_timestep_embed "
        "apply_control timestep_embedding"
    },
)
TRAINING_PATHS = Feature(
    "blocks are traced through the host's fused operators, which may be slower",
    {"comfy.model_management": "in_training"},
)
QUANTISED = Feature(
    "models in 8 bits or fewer run in PyTorch",
    {"comfy_kitchen.tensor": "QuantizedTensor.__tensor_flatten__ QuantizedTensor.from_float get_layout_class"},
    {
        "comfy.ops": "_full_precision_mm _full_precision_mm_config layout_type quant_format input_scale",
        "comfy_kitchen.tensor.base": "_qdata _layout_cls _param_",
    },
)
DYNAMIC_VRAM = Feature(
    "models under dynamic VRAM run in PyTorch",
    {
        "comfy.ops": "cast_modules_with_vbar(comfy_modules,dtype,device,bias_dtype,non_blocking) "
        "resolve_cast_module_with_vbar(s,dtype,device,bias_dtype,compute_dtype,want_requant)",
        "comfy.model_prefetch": "cleanup_prefetched_modules(module,comfy_modules)",
        "comfy.model_management": "sync_stream current_stream synchronize loaded_models",
        "comfy.model_patcher": "ModelPatcherDynamic.unpin_all_weights",
        "comfy_aimdo.model_vbar": "vbar_fault vbar_unpin vbar_signature_compare ModelVBAR.get_residency",
    },
    {
        "comfy.ops": "_v _v_signature _v_weight _v_bias _prefetch _lowvram_function needs_cast",
        "comfy.model_patcher": "_comfy_model_dtype _pin_state comfy_patched_weights dynamic_patchers",
        "comfy.model_prefetch": "_v_block _v_block_faulted prefetch_dynamic_vbars",
        "comfy.pinned_memory": "_pins",
    },
)
MERGING = Feature(
    "ComfyUI merges all LoRAs itself",
    {
        "comfy.model_patcher": "LowVramPatch",
        "comfy.weight_adapter": "LoRAAdapter.calculate_weight",
        "comfy.lora": "calculate_weight(patches,weight,key)",
        "comfy.float": "stochastic_rounding",
        "comfy.utils": "string_to_seed",
    },
    {"comfy.model_patcher": "prepared_patches", "comfy.ops": "requantize_from_float cast_geometry"},
)
PINNED_RAM = Feature(
    "on a small card, LoRAs are merged at each step",
    {
        "comfy.pinned_memory": "pin_memory(module)",
        "comfy.model_management": "pin_memory(tensor) unpin_memory STREAMS TOTAL_PINNED_MEMORY MAX_PINNED_MEMORY",
        "comfy.memory_management": "interpret_gathered_like(tensors,gathered) RAM_CACHE_HEADROOM",
    },
    {
        "comfy.pinned_memory": "balancer_priority balancer_entry registered",
        "comfy.model_patcher": "weights-loaded current_weight_patches_uuid",
    },
)
CUDA_GRAPHS = Feature(
    "plans run without CUDA graphs",
    {
        "comfy.model_management": "get_free_memory current_loaded_models",
        "comfy_aimdo.model_vbar": "ModelVBAR.set_watermark_limit",
    },
    {"comfy.model_patcher": "dynamic_vbars"},
)
ALLOCATION_GRAPH = Feature(
    "transformers run in PyTorch, unless ComfyUI is started with --disable-comfy-compiler",
    {"comfy.model_prefetch": "pause_malloc_graph", "comfy_aimdo.malloc_graph": "MallocGraph.pause MallocGraph.resume"},
    applies_with="comfy_aimdo.malloc_graph",
)
END_OF_A_NODE = Feature(
    "an image that runs out of memory may not be made again in PyTorch",
    {
        "comfy.model_prefetch": "cleanup_prefetch_queues",
        "comfy.model_management": "reset_cast_buffers",
        "comfy.memory_management": "aimdo_enabled",
    },
)
SHORT_LOADS = Feature(
    "each image starts with ComfyUI's whole load",
    {
        "comfy.model_patcher": "ModelPatcher._load_list ModelPatcher.get_all_callbacks",
        "comfy.patcher_extension": "CallbacksMP.ON_LOAD",
    },
    {"comfy.model_patcher": "backup backup_buffers object_patches_backup model_loaded_weight_memory"},
)
PLACEMENT = Feature(
    "on a small card, some blocks wait longer for their weights",
    {"comfy.model_patcher": "ModelPatcher._load_list"},
    {"comfy.model_patcher": "dynamic_vbars"},
)
INT8_COPIES = Feature(
    "precision 'int8' needs an INT8 file",
    {
        "comfy.model_patcher": "ModelPatcher.get_clone_model_override ModelPatcherDynamic",
        "comfy.model_management": "unload_model_and_clones",
        "comfy.controlnet": "ControlLora.pre_run",
    },
    {
        "comfy.model_patcher": "clone_base_uuid hook_backup force_cast_weights cached_patcher_init",
        "comfy.quant_ops": "int8_tensorwise",
    },
)
CONTROLNETS = Feature(
    "ControlNets run in PyTorch",
    {"comfy.controlnet": "ControlNet", "comfy.cldm.cldm": "ControlNet"},
    {"comfy.controlnet": "control_model control_model_wrapped previous_controlnet"},
)
VAES = Feature(
    "the VAE loader passes every VAE through",
    {
        "comfy.sd": "VAE.decode VAE.encode VAE.throw_exception_if_invalid VAE.spacial_compression_decode "
        "VAE.temporal_compression_decode",
        "comfy.ldm.modules.diffusionmodules.model": "Decoder Encoder",
    },
    {
        "comfy.sd": "first_stage_model vae_dtype output_device output_channels memory_used_decode latent_dim "
        "process_input"
    },
)
STAGES = Feature(
    "only models, and the VAEs of Stable Diffusion, Flux, Wan and LTX, run on engines",
    {"comfy.model_patcher": "ModelPatcher.model_patches_models ModelPatcher.model_dtype"},
    {"comfy.sd": "encode_token_weights cond_stage_model", "comfy.model_patcher": "current_weight_patches_uuid"},
)
QUEUE = Feature(
    "the tuner waits only for images that go through a loader",
    words={"execution": "get_tasks_remaining currently_running", "server": "prompt_queue"},
)
SWITCH = Feature(
    "workflows need the loader nodes",
    {"comfy_execution.graph": "DynamicPrompt.get_original_prompt(self)"},
    {"server": "add_on_prompt_handler", "execution": "get_original_prompt"},
)
RUNS = Feature(
    "the panel does not show the last run",
    {
        "comfy_execution.progress": "ProgressRegistry.register_handler(self,handler) "
        "ProgressHandler.start_handler(self,node_id,state,prompt_id) "
        "ProgressHandler.finish_handler(self,node_id,state,prompt_id)"
    },
    {
        "comfy_execution.progress": "self.dynprompt",
        "comfy_execution.graph": "self.original_prompt self.ephemeral_prompt",
        "execution": "currently_running task_done",
        "server": "prompt_queue",
    },
)
MEASURING = Feature(
    "the panel cannot measure",
    {
        "comfy.samplers": "CFGGuider sampler_object",
        "comfy.utils": "unpack_latents",
        "comfy.nested_tensor": "NestedTensor",
        "comfy.model_management": "interrupt_current_processing",
    },
    {"comfy.samplers": "original_conds", "execution": "not_empty", "server": "prompt_queue"},
)
FEATURES = [each for each in list(vars().values()) if isinstance(each, Feature)]


@functools.cache
def missing(feature: Feature) -> tuple[str, ...]:
    """Return the names of a feature that this ComfyUI lacks, or has with other parameters."""
    if feature.applies_with and feature.applies_with not in sys.modules:
        return ()
    tables = (feature.names, _has_name), (feature.words, _has_word)
    listed = ((module, name, has) for table, has in tables for module, some in table.items() for name in some.split())
    return tuple(f"{module}.{name.partition('(')[0]}" for module, name, has in listed if not has(module, name))


def problem(feature: Feature) -> Reason | None:
    """Return why a feature is off, if it is."""
    names = missing(feature)
    return Code.HOST_CHANGED(names[0], feature.without) if names else None


def require(feature: Feature) -> None:
    if cause := problem(feature):
        raise NotCovered(cause)


def finding() -> Any:
    """Return what the doctor says of this list."""
    from ...service.doctor import Finding

    causes = [f"Without {', '.join(missing(each))}, {each.without}." for each in FEATURES if missing(each)]
    text = [*causes, "Update TRT Builder."] if causes else ["It has every name that TRT Builder relies on."]
    return Finding("ComfyUI", not causes, " ".join([f"Release {release()}.", *text]))


def release() -> str:
    try:
        return importlib.import_module("comfyui_version").__version__
    except ImportError:
        return "unknown"


def _has_name(module: str, name: str) -> bool:
    path, _, parameters = name.rstrip(")").partition("(")
    try:
        found: Any = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    if not parameters:
        return True
    given = inspect.signature(found).parameters.values()
    return [each.name for each in given if each.default is each.empty] == parameters.split(",")


def _has_word(module: str, word: str) -> bool:
    """Look in the source, so that no server is imported. A word that begins with an underscore may end a name."""
    root = Path(next(iter(sys.modules["comfy"].__path__))).parent
    file = file_of(module) or root / f"{module.replace('.', '/')}.py"
    return file.is_file() and re.search(rf"{word}(?![a-z0-9])", _source(file)) is not None


@functools.cache
def _source(file: Path) -> str:
    return file.read_text(encoding="utf-8")
