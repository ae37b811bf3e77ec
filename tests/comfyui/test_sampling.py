"""Whatever the workflow, the latent is the one that ComfyUI gives without the pack."""

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, VISIBLE, assert_ran_on_plans
from workflow import build, load_checkpoint, loader, lora_file, prompt, report, sample, with_lora, write_small

from trt_builder.accuracy import relative_error
from trt_builder.errors import NotFinite
from trt_builder.hosts.comfyui import checkpoints
from trt_builder.runtime.kept import Kept
from trt_builder.seeded import seed_weights, seeded_tensor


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


@pytest.mark.parametrize("tokens", [(154, 231), (385, 77)], ids=str)
def test_long_prompts_of_unequal_length(model, tokens):
    assert_same_on_plans(loader(model), model, prompt(1, tokens[0]), prompt(2, tokens[1]))


def settled(model):
    """ComfyUI computes the schedule wherever the model lies, so the image that loads it differs in the last bits."""
    sample(model)
    return sample(model)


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
    refreshes, refresh = [], Kept.refresh
    monkeypatch.setattr(Kept, "refresh", lambda kept: refreshes.append(refresh(kept)))
    changing = assert_same_on_plans(fast, model, positive, steps=6)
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
    plans = set(shared_store.home.glob("plans/*.plan"))
    other = load_checkpoint(write_small(tmp_path / "other.safetensors", seed=3, in_channels=channels))
    assert (build(other) == build(model)) == (channels == 4)
    assert relative_error(assert_same_on_plans(loader(other), other), sample(model)) > VISIBLE
    assert set(shared_store.home.glob("plans/*.plan")) == plans


@pytest.mark.parametrize(
    ("kind", "width", "label"), [("SD20", 1024, None), ("SDXL", 2048, 2816), ("SDXLRefiner", 1280, 2560)]
)
def test_sd2_sdxl_and_its_refiner(kind, width, label):
    """The loader detects these only at full size, so they are made from ComfyUI's own configuration classes."""
    import comfy.model_management
    import comfy.model_patcher
    import comfy.ops
    import comfy.supported_models

    if getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False):
        pytest.skip("Under dynamic VRAM, layers get their weights only from a file.")
    narrow = checkpoints.CONFIGS["small"] | {"model_channels": 64, "context_dim": width, "adm_in_channels": label}
    narrow |= {"use_linear_in_transformer": True, "transformer_depth": [2, 0], "num_classes": label and "sequential"}
    config = getattr(comfy.supported_models, kind)(narrow)
    config.set_inference_dtype(torch.float16 if ON_GPU else torch.float32, None)
    network = config.get_model({})
    seed_weights(network.diffusion_model, torch.device("cpu"))
    model = comfy.model_patcher.ModelPatcher(network, comfy.model_management.get_torch_device(), torch.device("cpu"))
    name = build(model, min_width=0, max_width=0, min_height=0, max_height=0, max_batch_size=0)
    assert name.startswith({"SD20": "sd2-", "SDXL": "sdxl-", "SDXLRefiner": "sdxlrefiner-"}[kind])
    assert_same_on_plans(loader(model), model, prompt(1, width=width), prompt(2, width=width))


def test_a_controlnet_that_ends_halfway(model):
    import comfy.cldm.cldm
    import comfy.controlnet

    config = model.model.model_config.unet_config | {"hint_channels": 3}
    operations = type("Operations", (comfy.ops.manual_cast,), {"Linear": torch.nn.Linear})
    network = comfy.cldm.cldm.ControlNet(**config | {"transformer_depth_middle": -1}, operations=operations)
    seed_weights(network, torch.device("cpu"), 4)
    control = comfy.controlnet.ControlNet(network, load_device=model.load_device)
    hint = seeded_tensor((1, 3, 64, 64), torch.float32, torch.device("cpu"))
    control = control.set_cond_hint(hint, 1.0, (0.0, 0.5))
    prompts = prompt(1, control=control), prompt(2, control=control)
    controlled = assert_same_on_plans(loader(model), model, *prompts, steps=4)
    assert relative_error(controlled, sample(model, steps=4)) > VISIBLE


def test_blocks_that_the_host_offloads_run_in_pytorch_alone(model):
    fast = loader(model)
    sample(fast, steps=10)
    all_runs = report(fast).plan_runs
    layers = [patcher.model.diffusion_model.input_blocks[1][0].out_layers[3] for patcher in (fast, model)]

    def offload(step):
        layers[0].weight_function = [lambda weight: -3 * weight]

    actual = sample(fast, steps=10, on_step=offload)
    assert_ran_on_plans(report(fast))
    assert report(fast).plan_runs == all_runs - 9 and "1 blocks ran in PyTorch" in str(report(fast))
    layers.pop(0).weight_function = []
    assert relative_error(actual, sample(model, steps=10)) > VISIBLE
    assert relative_error(actual, sample(model, steps=10, on_step=offload)) < LATENT_TOLERANCE


def test_an_overflow_in_mid_image_stops_it_with_a_message(model):
    fast = loader(model)

    def overflow(step):
        fast.model.diffusion_model.input_blocks[1][0].in_layers[2].weight.data.fill_(torch.inf)

    with pytest.raises(NotFinite, match="runs in PyTorch"):
        sample(fast, on_step=overflow)
    sample(fast)
    assert not report(fast).engines and "overflows" in str(report(fast))


def test_unloading_frees_our_memory_and_the_next_image_is_right(model):
    import comfy.model_management

    fast = loader(model)
    first = settled(fast)
    comfy.model_management.unload_all_models()
    held = torch.cuda.memory_allocated() if ON_GPU else 0
    assert all(weight.is_contiguous() for weight in fast.model.parameters())
    assert torch.equal(settled(fast), first)
    assert_ran_on_plans(report(fast))
    comfy.model_management.unload_all_models()
    assert not ON_GPU or torch.cuda.memory_allocated() <= held
