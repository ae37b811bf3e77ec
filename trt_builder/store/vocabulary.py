"""All that a manifest may name. A manifest is data: whatever else it names makes it damaged, and is never looked up."""

import re

from ..core.open_sizes import ARITHMETIC

_ATEN = """
_adaptive_avg_pool2d _adaptive_avg_pool3d _fused_rms_norm _log_softmax _native_batch_norm_legit_no_training
_prelu_kernel _reshape_alias _safe_softmax _softmax _to_copy _unsafe_index _unsafe_view _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm_interface abs acos add addcdiv addcmul addmm addmv
alias all amax amin any arange argmax argmin asin atan atan2 avg_pool2d avg_pool3d baddbmm bitwise_and bitwise_not
bitwise_or bitwise_xor bmm cat ceil celu clamp clamp_max clamp_min clone constant_pad_nd convolution copy cos cosh
cumprod cumsum detach diag_embed diagonal diagonal_scatter div dot elu embedding empty empty_like eq erf exp exp2 expand
expm1 eye fill flip floor floor_divide fmod frac full full_like gather ge gelu glu gt hardsigmoid hardswish hardtanh
index index_add index_copy index_put index_select isinf isnan le leaky_relu lerp linalg_cross linalg_vector_norm
linspace log log10 log1p log2 log_sigmoid_forward logical_and logical_not logical_or logical_xor logsumexp lt
masked_fill max max_pool2d_with_indices max_pool3d_with_indices maximum mean min minimum mish mm mul mv nan_to_num
native_group_norm native_layer_norm ne neg new_empty new_full new_ones new_zeros norm ones ones_like permute
pixel_shuffle pixel_unshuffle pow prod reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu remainder
repeat replication_pad1d replication_pad2d replication_pad3d roll round rsqrt rsub scalar_tensor scatter scatter_add
select select_scatter sigmoid sign silu sin sinh slice slice_scatter softplus sort split split_with_sizes sqrt squeeze
stack std sub sum t tan tanh threshold topk transpose tril triu trunc unbind unfold unsafe_split unsqueeze
upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
upsample_trilinear3d var var_mean view where zero zeros zeros_like
"""
_OPERATORS = frozenset([*_ATEN.split(), "reshape", "sym_size"])
"""Those that models are known to use. For any other, PyTorch is loaded and asked."""
OUR_OPERATORS = frozenset(
    ("weight", "linear", "attention", "call_out", "part", "symbol", "size_input", "device_of", "getitem")
) | {"convolve", "double", "upsample", "group_norm", "operand", "segment_rows", "neighbourhood"}
_ON_SIZES = frozenset(f"size.{function.__name__}" for function in ARITHMETIC.values())
_ATTENTION_NAME = r"optimized_attention\w*|attention_pytorch|attention_function"
_PATH = r"(?!.*__)[\w.]*"
_ATTENTIONS = rf"(comfy|backend)\.[\w.]+:({_ATTENTION_NAME})|torch\.nn\.functional:scaled_dot_product_attention"
_TARGET = re.compile(
    rf"(layer|wrapper|method) {_PATH}|object \d+|operator torch\.ops:comfy_kitchen\.[a-z]\w*"
    rf"|function ({_ATTENTIONS}|trt_builder\.hosts\.diffusers\.attention:attention)"
)
_CLASS = re.compile(rf"(comfy|comfy_kitchen|einops|backend\.nn)\b[\w.]*:{_PATH}|types:SimpleNamespace")
_LAYER_CLASS = re.compile(rf"(comfy|spandrel|torch\.nn\.modules)\.(?![\w.]*__main__)[\w.]+:{_PATH}")
_FUNCTION = re.compile(
    rf"{_ATTENTIONS}|torch\.nn\.functional:(elu|gelu|leaky_relu|mish|relu|sigmoid|silu|tanh)"
    r"|comfy\.[\w.]+:(activations|ACTIVATIONS)\.\w+"
)
_CLOSURE = re.compile(
    r"(comfy\.(ldm|text_encoders|clip_model)|backend\.nn|diffusers\.models)\b[\w.]*:[\w.]+\.<locals>\.[\w.<>]+"
)
_CONSTANT = re.compile(
    r"bool|u?int\d+|b?float\d+\w*|complex\d+|strided|channels_last(_3d)?|(contiguous|preserve)_format"
)
_CONFIGURED_LAYER = "torch.nn.Linear"


def is_operator(name: str) -> bool:
    """Tell whether a graph may call an operator. One of PyTorch's is named as "aten.add.Tensor"."""
    if name in OUR_OPERATORS or name in _ON_SIZES:
        return True
    packet, _, overload = name.removeprefix("aten.").partition(".")
    if not name.startswith("aten.") or not re.fullmatch(r"(?!\w*out$)[a-zA-Z]\w*", overload):
        return False
    return packet in _OPERATORS or _is_arithmetic(packet, overload)


def _is_arithmetic(packet: str, overload: str) -> bool:
    """Return whether PyTorch tags it as elementwise, as a reduction, or as one of its core operators."""
    import torch

    if not re.fullmatch(r"(?!.*strided)[a-z]\w*[a-z\d]", packet):
        return False
    tags = getattr(getattr(getattr(torch.ops.aten, packet, None), overload, None), "tags", ())
    return any(tag.name in ("pointwise", "reduction", "core") for tag in tags)


def is_attention_name(name: str) -> bool:
    return bool(re.fullmatch(_ATTENTION_NAME, name))


def is_target(target: str) -> bool:
    return bool(_TARGET.fullmatch(target))


def is_class(name: str) -> bool:
    return bool(_CLASS.fullmatch(name))


def is_layer_class(name: str) -> bool:
    return bool(_LAYER_CLASS.fullmatch(name))


def is_function(name: str) -> bool:
    """Tell whether a name is that of an attention or an activation, which a model may hand to its layers."""
    return bool(_FUNCTION.fullmatch(name))


def is_closure(name: str) -> bool:
    return bool(_CLOSURE.fullmatch(name))


def is_path(path: str) -> bool:
    """Tell whether text is the path of a layer, or of what a layer holds."""
    return bool(re.fullmatch(_PATH, path))


def is_constant(name: str) -> bool:
    """Tell whether a name is that of a dtype, a layout or a memory format."""
    return bool(_CONSTANT.fullmatch(name))


def is_configured_layer(name: str) -> bool:
    """Tell whether a configuration may name this as a "target", which some of the hosts' networks call."""
    return name == _CONFIGURED_LAYER
