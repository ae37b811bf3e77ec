"""A patch is never ignored, and only what it touches leaves its plans."""

import copy
import importlib

import pytest
import torch
from machine import LATENT_TOLERANCE, VISIBLE, assert_ran_on_plans, facts_of, no_tensor_left_to_the_collector
from paging import AsOnACard
from workflow import assert_honoured, build, load_checkpoint, loader, prompt, report, sample, write_small

from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.models.accuracy import relative_error
from trt_builder.models.unet import ldm_patches
from trt_builder.weights.seeded import seed_weights


@pytest.fixture(scope="module")
def with_middle(tmp_path_factory):
    """PAG and SAG patch the transformer in the middle, which the smallest model lacks."""
    path = write_small(tmp_path_factory.mktemp("middle") / "middle.safetensors", transformer_depth_middle=1)
    build(load_checkpoint(path), min_width=32, min_height=32)
    return path


@pytest.fixture
def model(with_middle):
    return load_checkpoint(with_middle)


@pytest.fixture(scope="module")
def plain(with_middle):
    """The latent without any patch, and the plans that each call then runs."""
    with torch.inference_mode():
        fast = loader(load_checkpoint(with_middle))
        return sample(fast), report(fast).plan_runs // 3


def hosts_node(module, name, *arguments):
    def apply(model):
        node = getattr(importlib.import_module(f"comfy_extras.{module}"), name)
        return getattr(node(), node.FUNCTION)(model, *arguments)[0]

    apply.__name__ = name
    return apply


def free_u(model):
    with pytest.MonkeyPatch.context() as patch:  # It acts on blocks of two and four times this width.
        patch.setitem(model.model.model_config.unet_config, "model_channels", 160)
        return hosts_node("nodes_freelunch", "FreeU_V2", 1.3, 1.4, 0.9, 0.2)(model)


def in_place(change):
    def apply(model):
        clone = model.clone()
        change(clone)
        return clone

    apply.__name__ = change.__name__
    return apply


@in_place
def ip_adapter(model):
    from comfy.ldm.modules.attention import optimized_attention

    def attention(q, k, v, options):
        weight = 3 * options["sigmas"][0].item() ** 0.1
        return sum(
            w * optimized_attention(q, k[:, :n], v[:, :n], options["n_heads"]) for w, n in [(1, 77), (weight, 4)]
        )

    for place in [("input", 1), ("middle", 0, 0), ("output", 2), ("output", 3)]:
        model.set_model_attn2_replace(attention, *place)


@in_place
def on_every_cross_attention(model):
    model.set_model_attn2_patch(lambda q, k, v, options: (2 * q, k, -10 * v))


@in_place
def attention_couple(model):
    model.set_model_attn2_patch(lambda q, k, v, options: (q.repeat(2, 1, 1), torch.cat([k, -k]), torch.cat([v, 9 * v])))
    model.set_model_attn2_output_patch(lambda out, options: sum(out.chunk(2)))


@in_place
def counting_block_patch(model):
    calls = []

    def patch(h, skip, options):
        calls.append(options["block_index"])
        return h.view(len(h), -1).view(h.shape), skip * (1 - 0.2 * len(calls))

    model.set_model_output_block_patch(patch)


@in_place
def attention_override(model):
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda f, q, *args, **kwargs: q


@in_place
def object_patch(model):
    model.add_object_patch("diffusion_model.input_blocks.1.0.forward", lambda x, emb: -x)


@in_place
def weight_wrapper(model):
    model.add_weight_wrapper("diffusion_model.input_blocks.1.0.in_layers.2.weight", torch.neg)


TRANSFORMERS = 4
# Each patch, how many plan runs of a call it costs, and the patch or the code that the report names.
PATCHES = [
    (free_u, 0, "output_block_patch"),
    (hosts_node("nodes_pag", "PerturbedAttentionGuidance", 3.0), 0, "attn1"),
    (hosts_node("nodes_sag", "SelfAttentionGuidance", 2.0, 2.0), 0, "attn1"),
    (
        hosts_node("nodes_model_downscale", "PatchModelAddDownscale", 1, 2.0, 0.0, 0.5, True, "bicubic", "bicubic"),
        0,
        "input_block",
    ),
    (hosts_node("nodes_tomesd", "TomePatchModel", 0.6), 2 * TRANSFORMERS, "attn1_patch"),
    (ip_adapter, 0, "attn2"),
    (on_every_cross_attention, 0, "attn2_patch"),
    (attention_couple, 0, "attn2_output_patch"),
    (counting_block_patch, 0, "output_block_patch"),
    (attention_override, 0, Code.OTHER_ATTENTION),
    (object_patch, 1, Code.METHOD_REPLACED),
    (weight_wrapper, 0, None),
]


@pytest.mark.parametrize(("patch", "cost", "said"), PATCHES, ids=[case[0].__name__ for case in PATCHES])
def test_a_patch_before_or_after_the_loader(model, plain, patch, cost, said):
    def seeded(patcher):
        torch.manual_seed(0)  # Token merging draws from it.
        return sample(patcher)

    expected = seeded(patch(model))
    for fast in (patch(loader(model)), loader(patch(model))):
        actual = seeded(fast)
        assert_honoured(fast, actual, expected, plain[0])
        assert report(fast).plan_runs == report(fast).engines.total() * (plain[1] - cost)
        named = " ".join(facts_of(report(fast), Code.PATCHES))
        assert said in named if isinstance(said, str) else not said or said in report(fast).codes


@pytest.mark.parametrize("patch", [ip_adapter, on_every_cross_attention, attention_couple])
def test_a_patch_under_dynamic_vram_reads_no_weight_that_is_in_ram(dynamic_vram, model, plain, monkeypatch, patch):
    monkeypatch.setattr(ldm_patches, "_agrees", {})
    expected, fast = sample(patch(model)), patch(loader(model))
    with AsOnACard():
        assert_honoured(fast, sample(fast), expected, plain[0])
    assert report(fast).plan_runs == 3 * plain[1]


@pytest.mark.parametrize("patch", [lambda model: model, attention_override], ids=["whole", "in pieces"])
def test_an_image_frees_its_tensors_at_once(model, patch):
    sample(fast := patch(loader(model)))
    with no_tensor_left_to_the_collector():
        sample(fast)
    assert_ran_on_plans(report(fast))


def test_gligen(model, plain):
    import comfy.gligen
    import comfy.model_patcher

    fusers = [comfy.gligen.GatedSelfAttentionDense(320, 768, 8, 40) for _ in range(TRANSFORMERS)]
    network = comfy.gligen.Gligen(fusers, comfy.gligen.PositionNet(768, 768), 768)
    for layer in network.modules():  # Under dynamic VRAM they start with no weights.
        if isinstance(layer, torch.nn.Linear) and layer.weight is None:
            layer.weight = torch.nn.Parameter(torch.empty(layer.out_features, layer.in_features))
    seed_weights(network, torch.device("cpu")).to(model.model_dtype())
    for fuser in fusers:
        fuser.alpha_attn.fill_(1.0)
    patcher = comfy.model_patcher.ModelPatcher(network, model.load_device, torch.device("cpu"))
    boxes = prompt(1, gligen=("position", patcher, [(prompt(5)[0][0][:, 0], 4, 4, 0, 0)]))
    fast = loader(model)
    assert_honoured(fast, sample(fast, boxes), sample(model, boxes), plain[0])


@pytest.mark.parametrize(
    "region", [{"area": (6, 4, 2, 0)}, {"mask": torch.eye(8)[None], "mask_strength": 1.0}], ids=["area", "mask"]
)
def test_regional_and_masked_prompts(model, plain, region):
    fast, regional = loader(model), prompt(1) + prompt(3, strength=5.0, **region)
    regional[1][0] *= 5
    assert_honoured(fast, sample(fast, regional), sample(model, regional), plain[0])
    assert report(fast).replays == report(fast).engines.total()


def test_seamless_tiling_after_an_image_on_the_engine(model, plain):
    fast = loader(model)
    sample(fast)
    for patcher in (fast, model):
        for layer in patcher.model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"
    assert_honoured(fast, sample(fast), sample(model), plain[0])
    assert report(fast).plan_runs == 3 * 3 * TRANSFORMERS and Code.OTHER_SETTINGS in report(fast).codes


def test_a_custom_sampler_that_changes_a_setting_between_steps(model, plain):
    import comfy.sample
    import comfy.samplers

    def render(patcher):
        layers = [layer for layer in patcher.model.modules() if isinstance(layer, torch.nn.Conv2d)]

        def steps(denoise, x, sigmas, extra_args, **rest):
            for sigma, mode in zip(sigmas, ("zeros", "circular"), strict=False):
                for layer in layers:
                    layer.padding_mode = mode
                x = denoise(x, sigma[None], **extra_args)
            return x

        latent, sampler = torch.ones(1, 4, 8, 8), comfy.samplers.KSAMPLER(steps)
        arguments = patcher, latent, 4.0, sampler, torch.tensor([5.0, 2.0, 0.0]), prompt(1), prompt(2), latent
        return comfy.sample.sample_custom(*arguments, disable_pbar=True)

    fast = loader(model)
    assert_honoured(fast, render(fast), render(model), plain[0])


def test_a_hook_runs_once_a_call_and_sees_the_real_options(model, plain):
    def hooked(patcher):
        sigmas = []

        def hook(block, args, kwargs, output):
            sigmas.append(kwargs["transformer_options"]["sigmas"][0].item())
            return output * -len(sigmas)

        block = patcher.model.diffusion_model.input_blocks[1][1].transformer_blocks[0]
        with block.register_forward_hook(hook, with_kwargs=True):
            return sample(patcher), sigmas

    fast = loader(model)
    (actual, ours), (expected, theirs) = hooked(fast), hooked(model)
    assert_honoured(fast, actual, expected, plain[0])
    assert ours == pytest.approx(theirs, rel=1e-3) and report(fast).plan_runs == 3 * (plain[1] - 3)


@pytest.mark.parametrize(
    "options", [{"from_the_future": 1}, {"patches": {"from_the_future": [print]}}], ids=["option", "patch"]
)
def test_an_option_that_no_block_reads_costs_nothing(model, plain, options):
    fast = loader(model)
    fast.model_options["transformer_options"].update(options)
    assert relative_error(sample(fast), plain[0]) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert report(fast).plan_runs == 3 * plain[1] and report(fast).replays == 3


def test_a_host_that_calls_patches_in_another_way_runs_its_own_block(model, plain, monkeypatch):
    monkeypatch.setattr(ldm_patches, "_agrees", {})
    monkeypatch.setattr(ldm_patches._Patched, "_before", lambda self, name, *tensors: tensors)
    fast = on_every_cross_attention(loader(model))
    assert_honoured(fast, sample(fast), sample(on_every_cross_attention(model)), plain[0])
    assert report(fast).plan_runs == 3 * (plain[1] - 3 * TRANSFORMERS)


@pytest.mark.parametrize("target", ["FeedForward.forward", "optimized_attention"])
def test_host_code_that_another_pack_has_replaced(model, plain, monkeypatch, target):
    fast = loader(model)
    sample(fast)
    ours = (lambda self, x: -3 * self.net(x)) if "." in target else (lambda q, *_, **__: getattr(q, "tensor", q))
    monkeypatch.setattr(f"comfy.ldm.modules.attention.{target}", ours)
    assert_honoured(fast, sample(fast), sample(model), plain[0])
    assert target.partition(".")[0] in text_of("7")


def test_a_faulty_piece_is_set_aside_without_repeating_a_patch(model, plain, monkeypatch):
    from trt_builder.runtime.dispatch import Dispatch

    part = Dispatch.part

    def faulty(dispatch, which, block, *inputs):
        return tuple(x * (1.3 if which.name == "upsample" else 1) for x in part(dispatch, which, block, *inputs))

    monkeypatch.setattr(Dispatch, "part", faulty)
    fast = counting_block_patch(loader(model))
    assert_honoured(fast, sample(fast), sample(counting_block_patch(model)), plain[0])
    assert report(fast).plan_runs == 3 * (plain[1] - 1)
    assert report(fast).left_out and Code.BLOCKS_SET_ASIDE in report(fast).codes


def test_weights_that_a_patch_replaces_in_mid_call(either_vram, model, plain, with_middle):
    def swapping(patcher):
        layer, clone = patcher.model.diffusion_model.output_blocks[0][0].out_layers[3], patcher.clone()

        def patch(h, options):
            if options["block"] == ("input", 1):
                layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)
            return h

        clone.set_model_input_block_patch(patch)
        return clone

    fast, other = swapping(loader(model)), load_checkpoint(with_middle)
    assert_honoured(fast, sample(fast), sample(swapping(other)), plain[0])


def test_wrappers_of_other_packs_run_at_every_step_around_the_engine(model):
    def wrapped(patcher):
        clone, calls = patcher.clone(), []

        def wrapper(executor, x, *args, **kwargs):
            calls.append(x)
            # The two halves of the batch now differ, though the host has said that they are those of CFG.
            x = x if len(calls) == 1 else x * torch.tensor([1, 0.5]).to(x).view(2, 1, 1, 1)
            return executor(x, *args, **kwargs) * (1 + 0.2 * len(calls))

        clone.add_wrapper("diffusion_model", wrapper)
        clone.set_model_unet_function_wrapper(
            lambda apply, call: apply(call["input"], call["timestep"], **call["c"]) + 1
        )
        return sample(clone), len(calls)

    fast = loader(model)
    (actual, calls), (expected, _) = wrapped(fast), wrapped(model)
    assert_ran_on_plans(report(fast))
    assert calls == report(fast).replays == 3 and relative_error(actual, expected) < LATENT_TOLERANCE
    assert relative_error(actual, sample(model)) > VISIBLE


def test_a_node_that_copies_the_network(classic_vram, model, plain):
    fast = loader(model, "use PyTorch")
    sample(fast)
    duplicate = fast.clone()
    duplicate.wrappers = copy.deepcopy(fast.wrappers)
    duplicate.add_object_patch("diffusion_model", copy.deepcopy(fast.model.diffusion_model))
    assert relative_error(sample(duplicate), plain[0]) < LATENT_TOLERANCE
    assert not report(duplicate).engines and Code.OTHER_NETWORK in report(duplicate).codes


def test_torch_compile_takes_over(model):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    fast = loader(model, "use PyTorch").clone()
    set_torch_compile_wrapper(fast, backend="eager")
    assert relative_error(sample(fast, steps=1), sample(model, steps=1)) < LATENT_TOLERANCE
    assert not report(fast).engines and Code.COMPILE_NODE in report(fast).codes
