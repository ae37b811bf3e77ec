"""Whatever the workflow, the latent is the one that ComfyUI gives without the pack."""

import gc
import runpy

import pytest
import safetensors.torch
import torch
from machine import LATENT_TOLERANCE, ON_GPU, VISIBLE, assert_ran_on_plans
from workflow import (
    assert_honoured,
    build,
    load_checkpoint,
    loader,
    lora_file,
    node,
    prompt,
    report,
    sample,
    saved_by,
    settled,
    with_lora,
    write_small,
)

from trt_builder.bench.fixtures import comfyui_unets
from trt_builder.core.errors import NotFinite
from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui.adapters import obstacles
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.dispatch import Dispatch
from trt_builder.runtime.guards.watch import Watch
from trt_builder.runtime.unet import whole_call as network_segment
from trt_builder.weights.seeded import seed_weights, seeded_tensor


def assert_same_on_plans(fast, plain, *prompts, **request):
    actual = sample(fast, *prompts, **request)
    assert_ran_on_plans(report(fast))
    assert relative_error(actual, sample(plain, *prompts, **request)) < LATENT_TOLERANCE
    return actual


@pytest.mark.parametrize(
    "request_", [{}, {"cfg": 1.0}, {"images": 2}, {"width": 72, "height": 104}, {"steps": 20, "cfg": 7.0}], ids=str
)
def test_text_to_image(model, request_):
    fast = loader(model)
    assert_same_on_plans(fast, model, **request_)
    assert report(fast).replays == report(fast).engines.total() == request_.get("steps", 3)


@pytest.mark.parametrize("tokens", [(154, 231), (385, 77), (462, 462)], ids=str)
def test_long_prompts_of_unequal_length(model, tokens):
    assert_same_on_plans(loader(model), model, prompt(1, tokens[0]), prompt(2, tokens[1]))


def test_the_model_that_went_in_is_unharmed(model):
    before = settled(model)
    state = {name: vars(layer).keys() - {"comfy_patched_weights"} for name, layer in model.model.named_modules()}
    fast = loader(model)
    sample(fast)
    assert_ran_on_plans(report(fast))
    ran = report(fast)
    assert torch.equal(sample(model), before)
    assert report(fast) is ran and not model.wrappers and not model.attachments
    assert state == {n: vars(layer).keys() - {"comfy_patched_weights"} for n, layer in model.model.named_modules()}


def test_a_checkpoint_saved_afterwards_is_right(model, checkpoint_file, tmp_path):
    import comfy.sd
    from safetensors.torch import load_file

    fast = loader(model)
    sample(fast)
    comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), fast)
    saved = load_file(tmp_path / "saved.safetensors")
    assert all(torch.equal(saved[name].half(), weight) for name, weight in load_file(checkpoint_file).items())


@pytest.mark.parametrize("lora_first", [True, False])
def test_a_lora_before_or_after_the_loader_needs_no_build(model, shared_store, lora_first):
    engines, plain = shared_store.engines(), sample(model)
    for strength in (1.0, 0.5):
        fast = loader(with_lora(model, strength)) if lora_first else with_lora(loader(model), strength)
        assert relative_error(assert_same_on_plans(fast, with_lora(model, strength)), plain) > VISIBLE
    assert shared_store.engines() == engines


def test_a_lora_on_off_and_on_again(model):
    off = loader(model)
    on = with_lora(off)
    results = []
    for fast in (on, off, on):
        results.append(settled(fast))
        assert_ran_on_plans(report(fast))
    assert torch.equal(results[0], results[2])
    assert relative_error(results[1], sample(model)) < LATENT_TOLERANCE
    assert relative_error(results[0], sample(with_lora(model))) < LATENT_TOLERANCE


def test_a_hooked_lora_that_rewrites_weights_between_the_two_prompts(model):
    import comfy.hooks

    hooks = comfy.hooks.create_hook_lora(lora_file(model), 1.0, 0.0)
    start = comfy.hooks.HookKeyframeGroup()
    start.add(comfy.hooks.HookKeyframe(strength=1.0, start_percent=0.0))
    start.add(comfy.hooks.HookKeyframe(strength=-1.0, start_percent=0.4))
    hooks.set_keyframes_on_hooks(start)
    # The same prompt on both sides, so that only the weights tell the calls apart.
    hooked = assert_same_on_plans(loader(model), model, prompt(1, hooks=hooks), prompt(1))
    assert relative_error(hooked, sample(model, prompt(1), prompt(1))) > VISIBLE


def test_the_prompt_is_projected_once_for_each_change(model, monkeypatch):
    fast = loader(model)
    positive = prompt(1, start_percent=0.0, end_percent=0.1) + prompt(3, start_percent=0.1001, end_percent=1.0)
    positive[1][0] *= 4
    filled, refresh = [], network_segment.refresh
    monkeypatch.setattr(network_segment, "refresh", lambda values: filled.append(values) or refresh(values))
    changing = assert_same_on_plans(fast, model, positive, steps=6)
    refreshes = [values for values in filled if any(isinstance(key, torch.nn.Linear) for key in values)]
    assert len(refreshes) == (1 if ON_GPU else 2), "on a GPU, Python sees only the capture"
    assert relative_error(changing, sample(model, steps=6)) > VISIBLE


def test_a_prompt_that_changes_behind_the_hosts_back(model, monkeypatch):
    def sample_with_changes(patcher):
        network_call, signs = patcher.model.apply_model, iter([1, 1, -1, 1])

        def apply_model(x, t, c_crossattn, **rest):
            return network_call(x, t, c_crossattn=c_crossattn * 3 * next(signs), **rest)

        with monkeypatch.context() as patch:
            patch.setattr(patcher.model, "apply_model", apply_model)
            return sample(patcher, steps=4)

    fast = loader(model)
    assert relative_error(sample_with_changes(fast), sample_with_changes(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))


@pytest.mark.parametrize("channels", [4, 9, 8], ids=["same architecture", "inpainting", "instruct-pix2pix"])
def test_other_checkpoints_share_the_plans(model, shared_store, tmp_path, channels):
    plans = {plan.key for engine in shared_store.engines() for plan in engine.plans}
    other = load_checkpoint(write_small(tmp_path / "other.safetensors", seed=3, in_channels=channels))
    assert (build(other) == build(model)) == (channels == 4)
    assert relative_error(assert_same_on_plans(loader(other), other), sample(model)) > VISIBLE
    choices = shared_store.find(build(other)).choices
    assert {choice.part for choice in choices if choice.plan and choice.plan.key not in plans} <= {"first_layer"}


def narrow_model(kind, width, label):
    """The loader detects these only at full size, so they are made from ComfyUI's own configuration classes."""
    import comfy.model_management
    import comfy.model_patcher
    import comfy.ops
    import comfy.supported_models

    if getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False):
        pytest.skip("Under dynamic VRAM, layers get their weights only from a file.")
    narrow = comfyui_unets.CONFIGS["small"] | {"model_channels": 64, "context_dim": width, "adm_in_channels": label}
    narrow |= {"use_linear_in_transformer": True, "transformer_depth": [2, 0], "num_classes": label and "sequential"}
    config = getattr(comfy.supported_models, kind)(narrow)
    config.set_inference_dtype(torch.float16 if ON_GPU else torch.float32, None)
    network = config.get_model({})
    seed_weights(network.diffusion_model, torch.device("cpu"))
    model = comfy.model_patcher.ModelPatcher(network, comfy.model_management.get_torch_device(), torch.device("cpu"))
    name = build(model, min_width=0, max_width=0, min_height=0, max_height=0, max_batch_size=0)
    assert name.startswith({"SD20": "sd2-", "SDXL": "sdxl-", "SDXLRefiner": "sdxlrefiner-"}[kind])
    return model, prompt(1, width=width), prompt(2, width=width)


def test_sd2():
    model, *prompts = narrow_model("SD20", 1024, None)
    assert_same_on_plans(loader(model), model, *prompts)


def test_sdxl_and_then_its_refiner():
    import comfy.sample

    stages = [narrow_model("SDXL", 2048, 2816), narrow_model("SDXLRefiner", 1280, 2560)]

    def render(wrap):
        latents = [torch.zeros(1, 4, 8, 8)]
        for (model, *prompts), span in zip(stages, ({"last_step": 2}, {"start_step": 2}), strict=True):
            noise, model = comfy.sample.prepare_noise(latents[0], 1) * ("last_step" in span), wrap(model)
            arguments = model, noise, 4, 4.0, "euler", "normal", *prompts, latents[-1]
            latents.append(comfy.sample.sample(*arguments, disable_pbar=True, **span))
            if wrap is loader:
                assert_ran_on_plans(report(model))
        return latents

    (_, base, refined), expected = render(loader), render(lambda model: model)[-1]
    assert relative_error(refined, expected) < LATENT_TOLERANCE and relative_error(refined, base) > 0.01


@pytest.mark.parametrize("images", [3, 5])
def test_more_images_than_the_engine_was_built_for(model, images):
    fast = loader(model)
    assert_same_on_plans(fast, model, images=images, steps=1)
    assert report(fast).plan_runs == 26 * {3: 2, 5: 3}[images], "each part in slices of at most 4"


def test_the_two_halves_of_cfg_share_what_comes_before_the_prompt(model, monkeypatch):
    batches, part = {}, Dispatch.part

    def noting(dispatch, which, block, x, *rest):
        batches.setdefault(which.name, len(x))
        return part(dispatch, which, block, x, *rest)

    monkeypatch.setattr(Dispatch, "part", noting)
    assert_same_on_plans(loader(model), model)
    shared = {"residual", "to_tokens", "before_self_attention", "before_cross_attention"}
    assert {name for name, batch in batches.items() if batch == 1} == shared


def test_under_ksampler_the_whole_network_is_looked_over_once_an_image(either_vram, model, monkeypatch):
    import nodes

    fast, looks, changed = loader(model), [], Watch.changed
    sample(fast, steps=1)
    monkeypatch.setattr(Watch, "changed", lambda watch, full=True: looks.append(full) or changed(watch, full))
    nodes.KSampler().sample(
        fast, 1, 3, 4.0, "euler", "normal", prompt(1), prompt(2), {"samples": torch.zeros(1, 4, 8, 8)}
    )
    assert report(fast).replays == 3 and looks == [True, False, False] + [False] * (either_vram == "dynamic_vram")


def from_latent(model, latent, **request):
    import comfy.sample

    noise = comfy.sample.prepare_noise(latent, 1)
    arguments = model, noise, 3, 4.0, "euler", "normal", prompt(1), prompt(2), latent
    return comfy.sample.sample(*arguments, disable_pbar=True, **request)


@pytest.mark.parametrize(
    "request_", [{"denoise": 0.5}, {"noise_mask": torch.eye(8)[None]}], ids=["img2img", "inpainting"]
)
def test_from_an_image(model, request_):
    fast, latent = loader(model), seeded_tensor((1, 4, 8, 8), torch.float32, torch.device("cpu"))
    actual = from_latent(fast, latent, **request_)
    assert_honoured(fast, actual, from_latent(model, latent, **request_), from_latent(model, latent))


def test_a_hires_fix_takes_the_best_engine_for_each_pass(model):
    ranged, static = build(model), node("BuildTRTEngine").build(model, width=96, height=96, wait=True)[1]
    fast, results = loader(model), []
    for patcher in (fast, model):
        first = sample(patcher)
        assert patcher is model or list(report(fast).engines) == [ranged]
        results.append(from_latent(patcher, torch.nn.functional.interpolate(first, 12), denoise=0.6))
    assert list(report(fast).engines) == [static]
    assert_honoured(fast, *results, torch.nn.functional.interpolate(first, 12))


def dora(model):
    tensors = lora_file(model, 8)
    for key in [key for key in tensors if key.endswith("lora_up.weight")]:
        tensors[key.replace("lora_up.weight", "dora_scale")] = torch.full_like(tensors[key][:, :1], 1.2)
    return with_lora(model, 1.0, tensors)


def stack(model):
    return with_lora(with_lora(model, 0.7), -0.6, lora_file(model, 8))


def v_prediction(model):
    from comfy_extras.nodes_model_advanced import ModelSamplingDiscrete

    return ModelSamplingDiscrete().patch(model, "v_prediction", False)[0]


@pytest.mark.parametrize("change", [dora, stack, v_prediction, "merge"])
def test_other_weights_before_or_after_the_loader_need_no_build(model, shared_store, tmp_path, change):
    if change == "merge":
        from comfy_extras.nodes_model_merging import ModelMergeSimple

        other = load_checkpoint(write_small(tmp_path / "other.safetensors", seed=3))

        def change(patcher):
            return ModelMergeSimple().merge(patcher, other, 0.7)[0]

    engines, without, expected = shared_store.engines(), sample(model), sample(change(model))
    for fast in (loader(change(model)), change(loader(model))):
        assert_honoured(fast, sample(fast), expected, without)
        assert report(fast).replays == 3
    assert shared_store.engines() == engines


def test_a_model_that_has_sampled_is_saved_as_without_us(model):
    fast, file = loader(model), saved_by("ModelSave", model)
    weights = safetensors.torch.save(model.model.diffusion_model.state_dict())
    first = settled(fast)
    assert safetensors.torch.save(fast.model.diffusion_model.state_dict()) == weights
    assert torch.equal(sample(fast), first) and report(fast).replays == 3
    assert saved_by("ModelSave", fast) == file


def test_a_new_loader_loads_no_plan_again(model, monkeypatch):
    sample(loader(model), steps=1)
    gc.collect()
    monkeypatch.setattr("trt_builder.runtime.engine.load_plan", None)
    assert_same_on_plans(loader(with_lora(model)), with_lora(model), steps=1)


def test_an_overflow_in_mid_image_has_it_made_again_in_pytorch(model, monkeypatch):
    replay, calls = network_segment.Replay.__call__, []

    def overflowing(*arguments):
        calls.append(None)
        return (replay(*arguments)[0] * torch.nan,) if len(calls) % 3 == 2 else replay(*arguments)

    monkeypatch.setattr(network_segment.Replay, "__call__", overflowing)
    fast = loader(model, "use PyTorch")
    for _ in range(2):
        assert relative_error(sample(fast), sample(model.clone())) < LATENT_TOLERANCE
        assert not report(fast).engines and Code.NOT_FINITE in report(fast).codes
    calls.clear()
    with pytest.raises(NotFinite, match="overflows"):
        sample(with_lora(loader(model)))


@pytest.mark.parametrize("place", ["callback", "sampler", "noise", "guider", "guider's method", "ComfyUI's function"])
def test_weights_that_are_changed_in_place_between_steps_are_used(classic_vram, model, monkeypatch, place):
    import comfy.samplers

    derived = ("attn2.to_v.weight", "emb_layers.1.weight")
    weights = [weight for name, weight in model.model.diffusion_model.named_parameters() if name.endswith(derived)]
    flips = []

    def flip(*arguments):
        flips.append([weight.neg_() for weight in weights])

    def flipping(function):
        return lambda *args, **kwargs: (function(*args, **kwargs), flip())[0]

    def render(patcher, changed=True):
        guider, sampler, callback = comfy.samplers.CFGGuider(patcher), comfy.samplers.ksampler("euler"), None
        guider.set_conds(prompt(1), prompt(2))
        guider.set_cfg(4.0)
        with monkeypatch.context() as patch:
            if place == "noise":
                options = {"noise_sampler": flipping(lambda *sigmas: 0)} if changed else {"s_noise": 0}
                sampler = comfy.samplers.ksampler("euler_ancestral", options)
            elif not changed:
                pass
            elif place == "callback":
                callback = flip
            elif place == "sampler":
                euler = sampler.sampler_function
                sampler.sampler_function = lambda *args, **kwargs: euler(*args, **kwargs | {"callback": flip})
            elif place == "guider":
                guider.predict_noise = flipping(guider.predict_noise)
            elif place == "guider's method":
                patch.setattr(type(guider), "predict_noise", flipping(type(guider).predict_noise))
            else:
                patch.setattr(comfy.samplers, "cfg_function", flipping(comfy.samplers.cfg_function))
            noise, sigmas = seeded_tensor((1, 4, 8, 8), torch.float32, torch.device("cpu")), torch.tensor([9.0, 3, 0])
            result = guider.sample(noise, torch.zeros_like(noise), sampler, sigmas, None, callback, True, 1)
        if len(flips) % 2:
            flip()
        return result

    fast = loader(model)
    assert_honoured(fast, render(fast), render(model), render(model, changed=False))
    assert report(fast).replays == 2


def test_the_guiders_of_comfyuis_own_nodes_are_not_foreign(model, comfyui_root):
    import comfy.samplers

    path = comfyui_root / "comfy_extras" / "nodes_custom_sampler.py"
    nodes = runpy.run_path(str(path), run_name=str(path.with_suffix("")))  # As ComfyUI names them.
    for guider in (comfy.samplers.CFGGuider(model), nodes["Guider_Basic"](model)):
        guider.conds = {}
        assert obstacles.sampler_is_the_hosts(guider, comfy.samplers.sampler_object("euler"), None)
