"""Samples with Forge Neo's transformers, in Neo's own Python. Each line of input is a case, and gets a line of JSON."""

import functools
import json
import os
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[3]))

from trt_builder.bench.fixtures import neo_transformers as seeded
from trt_builder.bench.neo import on_engines
from trt_builder.core.overrides import replaced
from trt_builder.hosts.forge import neo
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.selection import Preferences
from trt_builder.service import jobs
from trt_builder.store import Store
from trt_builder.weights.formats import NEO_GGUF, settings_of
from trt_builder.weights.lease import stored
from trt_builder.weights.seeded import seeded_tensor

FLUX = {"hidden_size": 256, "num_heads": 2, "depth": 2, "depth_single_blocks": 2, "context_in_dim": 32}
KREA = {"features": 128, "txtdim": 32, "heads": 2, "kvheads": 1, "layers": 2, "txtlayers": 2}
# For each: how it is cut down, its latent, and its prompt.
SMALL = {
    "flux": (FLUX, (16,), (32,)),
    "klein": (FLUX, (128,), (32,)),
    "wan": ({"dim": 256, "num_heads": 2, "ffn_dim": 256, "num_layers": 2, "text_dim": 32}, (16, 2), (32,)),
    "qwen": ({"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 32}, (16, 1), (32,)),
    "zimage": ({"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "cap_feat_dim": 32}, (16,), (32,)),
    "krea2": (KREA | {"txtheads": 2, "txtkvheads": 2}, (16, 1), (64,)),
}


def load(arch, file, stored_as):
    from backend.args import dynamic_args

    config, dynamic_args.forge_unet_storage_dtype = seeded.config_of(arch) | SMALL[arch][0], stored_as
    return seeded.load(arch, config, seeded.seeded_file(arch, config, file, DEVICE))


def read_as_neo_does(kind):
    """How far our product with a GGUF weight is from that of Neo's layer, and from ours in a build process."""
    from backend.operations import ForgeOperationsGGUF
    from backend.operations_gguf import ParameterGGUF, gguf

    neo.host()
    blocks = NEO_GGUF.seeded_blocks(kind, (4, 256), torch.Generator().manual_seed(0))
    layer, x = ForgeOperationsGGUF.Linear(), torch.eye(256, dtype=torch.float16)
    layer.weight = ParameterGGUF(blocks, tensor_type=gguf.GGMLQuantizationType[kind], tensor_shape=torch.Size((4, 256)))
    layer.weight.gguf_cls.bake(layer.weight)
    ours = functools.partial(NEO_GGUF.linear, x, own := stored(layer), None, False, settings_of(layer, own))
    with replaced(sys.modules["modules_forge.packages.gguf.quick_4bits_ops"], disable_all_optimizations=True):
        in_a_build = ours()
    return [relative_error(each, layer(x)) for each in (ours(), in_a_build)]


def run(arch, file=None, stored_as=None, images=({},)):
    model, results = load(arch, file, stored_as and getattr(torch, stored_as)), []
    for image in images:
        results.append(compared(arch, model, **image))
    return results


def compared(arch, plain, side=8, tokens=7, lora=None, online=True, patch=None):
    """Ours beside Neo's own, and how far Neo's own is from its result without the LoRA or the patch."""
    _, channels, width = SMALL[arch]
    noise = seeded_tensor((1, *channels, 8, side), torch.float32, DEVICE)
    prompt = seeded_tensor((1, tokens, *width), torch.float32, DEVICE, 1)
    sample = functools.partial(seeded.sample, noise=noise, prompt=prompt, steps=2, cfg=2.0)
    without, model = sample(plain), seeded.with_lora(plain, 4, lora, online) if lora else plain
    with PATCHES[patch](model):
        expected = sample(model)
        for _ in range(1 + bool(lora or patch)):  # The first shows the engine what other code gives.
            actual, report = on_engines(model, Store.default(), Preferences(wait=True), lambda: sample(model))
        assert torch.equal(sample(model), expected)
    errors = {"error": relative_error(actual, expected), "change": relative_error(expected, without)}
    counts = {"calls": report.engines.total(), "pytorch": report.pytorch.total(), "left_out": report.left_out}
    facts = {"engines": list(report.engines), "codes": sorted(code.name for code in report.codes), "said": str(report)}
    eager = [work for some in report.eager_work.values() for work in some]
    return errors | counts | facts | {"plan_runs": report.plan_runs, "eager": eager}


def radial(model):
    """As Neo's Radial Attention does, from outside its backend."""
    wan = sys.modules["backend.nn.wan"]
    return replaced(wan, attention=lambda *args, **kwargs: -wan.attention_function(*args, **kwargs))


def offloaded(model):
    """Neo loads the model in part. On the CPU, that shows in its layers' flags and in when LoRAs are merged."""
    from backend import memory_management

    def load_in_part(models, **rest):
        (unet,) = models
        unet.unpatch_model(unet.offload_device)
        unet.patch_model(DEVICE, lowvram_model_memory=unet.model_size() // 2)
        assert unet.model.model_lowvram

    return replaced(memory_management, load_models_gpu=load_in_part)


@contextmanager
def another_attention(model):
    """One of Neo's that no tactic stands for, as SageAttention. That one needs a card."""
    theirs = sys.modules["backend.attention"]
    exec("def attention_other(*args, **kwargs): return -attention_pytorch(*args, **kwargs)", vars(theirs))
    chosen = {"attention_function": theirs.attention_other}
    with replaced(theirs, **chosen), replaced(sys.modules["backend.nn.wan"], **chosen):
        yield


PATCHES = {"another attention": another_attention, None: replaced, "radial": radial, "offloaded": offloaded}

if __name__ == "__main__":
    answers, jobs.is_tunable = os.fdopen(os.dup(1), "w"), lambda spec: False
    os.dup2(2, 1)
    DEVICE = seeded.start(Path(sys.argv[1]), *sys.argv[2:])
    for line in sys.stdin:
        try:
            answer = read_as_neo_does(case) if isinstance(case := json.loads(line), str) else run(**case)
        except Exception:
            answer = traceback.format_exc()
        print(json.dumps(answer), file=answers, flush=True)
