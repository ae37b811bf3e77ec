"""Each task of diffusers' pipelines, against the same pipeline without engines."""

import diffusers
import pytest
import torch
from machine import LATENT_TOLERANCE
from small_pipelines import (
    assert_differs,
    assert_same,
    controlnet,
    fast,
    ip_adapter,
    lora,
    picture,
    refiner,
    render,
    sd,
    sdxl,
)
from unets import noise

from trt_builder import report
from trt_builder.core.reasons import Code
from trt_builder.hosts.diffusers import pipelines
from trt_builder.models.accuracy import relative_error


@pytest.fixture(scope="module")
def pair():
    return fast(sd()), sd()


def as_task(pipelines, name, **components):
    return [getattr(diffusers, name).from_pipe(each, torch_dtype=each.dtype, **components) for each in pipelines]


@pytest.mark.parametrize(
    ("scheduler", "settings"),
    [
        ("EulerDiscreteScheduler", {}),
        ("PNDMScheduler", {"num_inference_steps": 4, "guidance_scale": 9.0}),
        ("HeunDiscreteScheduler", {"guidance_scale": 1.0, "num_images_per_prompt": 2}),
        ("DPMSolverMultistepScheduler", {"num_inference_steps": 1, "guidance_rescale": 0.7}),
        ("EulerAncestralDiscreteScheduler", {"num_images_per_prompt": 3}),
    ],
)
def test_text_to_image(scheduler, settings):
    ours, plain = fast(sd()), sd()
    for each in (ours, plain):
        each.scheduler = getattr(diffusers, scheduler).from_config(each.scheduler.config)
    assert_same(ours, plain, **settings)
    assert report(ours).replays == report(ours).engines.total() and len(report(ours).vae) == 1


def test_img2img_and_inpainting_in_pipelines_that_share_the_networks(pair):
    redrawn = assert_same(*as_task(pair, "AutoPipelineForImage2Image"), image=picture())
    assert len(report(pair[0]).vae) == 2, "the encoder did not run"
    inpainted = assert_same(*as_task(pair, "AutoPipelineForInpainting"), image=picture(), mask_image=picture(1, "L"))
    assert_differs(redrawn, inpainted)


def test_base_then_refiner():
    (base, second), (plain_base, plain_second) = (fast(sdxl()), fast(refiner())), (sdxl(), refiner())
    latent = assert_same(base, plain_base, num_inference_steps=4, denoising_end=0.5, output_type="latent")
    assert_same(second, plain_second, num_inference_steps=4, denoising_start=0.5, image=latent)
    assert report(base).engines.keys() != report(second).engines.keys() and report(second).vae


@pytest.mark.parametrize("guess_mode", [False, True])
def test_two_controlnets_of_which_one_ends_halfway(pair, guess_mode):
    plain = sd()
    ours, theirs = (
        as_task([each], "StableDiffusionControlNetPipeline", controlnet=nets(each))[0] for each in (sd(), plain)
    )
    settings = {
        "image": [picture(1), picture(2)],
        "controlnet_conditioning_scale": [0.6, 1.0],
        "guess_mode": guess_mode,
    }
    image = assert_same(fast(ours), theirs, **settings, control_guidance_end=[0.5, 1.0], num_inference_steps=4)
    assert [each.replays for each in report(ours).controlnets] == [4, 4]
    assert_differs(image, render(theirs, **settings, num_inference_steps=4))


def nets(pipeline):
    return diffusers.MultiControlNetModel([controlnet(pipeline, seed) for seed in (3, 4)])


def test_loras_fused_or_not():
    ours, plain = fast(sd()), sd()
    without, full_speed = assert_same(ours, plain), report(ours).plan_runs
    files = {name: lora(plain, seed) for name, seed in (("a", 5), ("b", 8))}
    steps = [
        lambda each: [each.load_lora_weights(dict(files[name]), adapter_name=name) for name in files],
        lambda each: each.set_adapters(["a", "b"], [0.8, -0.5]),
        lambda each: each.fuse_lora(components=["unet"], lora_scale=0.5),
        lambda each: [each.unfuse_lora(components=["unet"]), each.set_adapters("b")],
        lambda each: each.disable_lora(),
        lambda each: each.enable_lora(),
        lambda each: each.unload_lora_weights(),
    ]
    before = without
    for change in steps:
        change(ours), change(plain)
        image = assert_same(ours, plain)
        assert_differs(image, before)
        assert report(ours).replays == 3 and report(ours).plan_runs == full_speed
        before = image
    assert relative_error(image, without) < LATENT_TOLERANCE


def test_a_lora_from_before_accelerate_and_its_scale_in_the_call():
    ours, plain = sd(), sd()
    for each in (ours, plain):
        each.load_lora_weights(lora(each, 5))
    whole = assert_same(fast(ours), plain)
    assert_differs(assert_same(ours, plain, cross_attention_kwargs={"scale": 0.3}), whole)
    assert report(ours).replays == 3

    def fade(pipeline, step, timestep, tensors):
        pipeline.set_adapters(pipeline.get_active_adapters(), 0.5 - step)
        return tensors

    assert_differs(assert_same(ours, plain, callback_on_step_end=fade), whole)


def test_a_lora_and_its_layers_may_be_rewritten_between_images():
    import peft

    ours, plain = fast(sd()), sd()
    for each in (ours, plain):
        torch.manual_seed(1)
        each.unet.add_adapter(peft.LoraConfig(target_modules=["to_v", "conv1"], init_lora_weights=False))
    before = assert_same(ours, plain)
    for path in ("lora_B", "base_layer"):
        for name, weight in (*ours.unet.named_parameters(), *plain.unet.named_parameters()):
            if path in name:
                weight.data.neg_()  # This changes no address, version or magnitude.
        assert_differs(image := assert_same(ours, plain), before)
        assert report(ours).replays == 3
        before = image


def test_a_lora_that_does_more_than_add_stays_as_it_is():
    import peft

    ours, plain = fast(sd()), sd()
    without = assert_same(ours, plain)
    for each in (ours, plain):
        torch.manual_seed(1)
        each.unet.add_adapter(peft.LoraConfig(target_modules=["to_v"], use_dora=True, init_lora_weights=False))
    assert_differs(assert_same(ours, plain), without)
    assert not report(ours).replays


def test_ip_adapter_and_its_scale():
    ours, plain = fast(sd()), sd()
    before = assert_same(ours, plain)
    for each in (ours, plain):
        each.load_ip_adapter(ip_adapter(each), subfolder="", weight_name="", image_encoder_folder=None)
    for scale, seed in ((1.0, 1), (1.0, 2), (0.3, 2)):
        for each in (ours, plain):
            each.set_ip_adapter_scale(scale)
        image = assert_same(ours, plain, ip_adapter_image_embeds=[noise(2, 1, 16, seed=seed)])
        assert_differs(image, before)
        before = image


def test_free_u_and_a_tiled_vae():
    ours, plain = fast(sd()), sd()
    before = assert_same(ours, plain)
    for each in (ours, plain):
        each.enable_freeu(0.9, 0.2, 1.5, 1.6)
    assert_differs(assert_same(ours, plain), before)
    for each in (ours, plain):
        each.vae.enable_tiling()
    assert relative_error(render(ours), render(plain)) < LATENT_TOLERANCE
    assert Code.BEING_BUILT not in report(ours).codes


def test_a_callback_may_change_the_weights_and_the_prompt():
    def callback(pipeline, step, timestep, tensors):
        for name, weight in pipeline.unet.named_parameters():
            if "attn2.to_v" in name or "time_emb_proj" in name:
                weight.data.neg_()
        return {"prompt_embeds": torch.roll(tensors["prompt_embeds"], 1, 2)}

    settings = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    assert_differs(assert_same(fast(sd()), sd(), **settings), render(sd()))


def test_diffusers_own_code_is_not_foreign(pair):
    assert not pipelines._has_foreign_code(pair[0], pipelines.interceptors_of(pair[0]))


@pytest.mark.parametrize("place", ["callback", "scheduler", "hook"])
def test_weights_that_are_changed_in_place_between_steps_are_used(place):
    def changed(pipeline):
        def flip(*arguments):
            for name, weight in pipeline.unet.named_parameters():
                if name.endswith(("attn2.to_v.weight", "time_emb_proj.weight")):
                    weight.data.neg_()

        class Scheduler(type(pipeline.scheduler)):
            def scale_model_input(self, *arguments):
                return flip() or super().scale_model_input(*arguments)

        if place == "scheduler":
            pipeline.scheduler.__class__ = Scheduler
        elif place == "hook":
            pipeline.unet.register_forward_pre_hook(flip)
        callback = (lambda *arguments: flip() or {}) if place == "callback" else None
        return render(pipeline, output_type="latent", callback_on_step_end=callback)

    actual = changed(ours := fast(sd(), vae=False))
    assert report(ours).replays == 3 and relative_error(actual, changed(sd())) < LATENT_TOLERANCE
    assert_differs(actual, render(sd(), output_type="latent"))
