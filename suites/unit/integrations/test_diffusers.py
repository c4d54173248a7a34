"""`--shrink` for diffusers, on a pipeline of Stable Diffusion's size that has no weights."""

import json

import pytest

from fixtures.scripts import check
from shardcheck import BadInput
from shardcheck.hf.shrink.diffusion import tiny_settings

PARTS = {
    "unet": ("diffusers", "UNet2DConditionModel", {"sample_size": 64, "cross_attention_dim": 768}),
    "vae": (
        "diffusers",
        "AutoencoderKL",
        {
            "block_out_channels": [128, 256, 512, 512],
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
        },
    ),
    "text_encoder": (
        "transformers",
        "CLIPTextModel",
        {"model_type": "clip_text_model", "hidden_size": 768, "num_attention_heads": 12},
    ),
    "scheduler": ("diffusers", "DDIMScheduler", {"steps_offset": 1, "clip_sample": False}),
}


@pytest.fixture
def pipeline(tmp_path):
    pytest.importorskip("diffusers")
    index = {"_class_name": "StableDiffusionPipeline", "requires_safety_checker": False}
    for name, (library, cls, config) in PARTS.items():
        index[name] = library, cls
        file = tmp_path / name / ("scheduler_config.json" if name == "scheduler" else "config.json")
        file.parent.mkdir()
        file.write_text(json.dumps({"_class_name": cls, **config}))
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    return tmp_path


def test_the_parts_of_a_tiny_pipeline_fit_together(pipeline):
    report = check("diffusion.py", "pipeline", pipeline, shrink=True, steps=2)

    assert report.ok, str(report)
    assert "False 64 8" in report.output
    assert any("cross_attention_dim=32 (was 768)" in note for note in report.notes)


def test_a_model_from_a_config_takes_the_real_inputs(pipeline):
    report = check("diffusion.py", "from_config", pipeline, shrink=True, steps=2)

    assert report.ok, str(report)


def test_a_model_that_is_too_large_is_refused_before_it_loads(pipeline):
    (pipeline / "unet/config.json").write_text(json.dumps({"block_out_channels": [1 << 15] * 4}))
    with pytest.raises(BadInput, match=r"unet is too large.*\nFix: add --shrink"):
        check("diffusion.py", "pretrained", pipeline)


def test_conditioning_follows_the_text_encoders_and_other_inputs_stay():
    sdxl = {
        "block_out_channels": [320, 640, 1280],
        "in_channels": 4,
        "cross_attention_dim": 768 + 1280,
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 1280 + 6 * 256,
    }
    assert tiny_settings(sdxl, {768: 32, 1280: 32}) == sdxl | {
        "block_out_channels": [32, 64, 64],
        "cross_attention_dim": 64,
        "projection_class_embeddings_input_dim": 32 + 6 * 256,
    }


def test_a_transformer_keeps_the_head_size_that_its_rotary_axes_fill():
    flux = {
        "num_layers": 19,
        "num_single_layers": 38,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "axes_dims_rope": (16, 56, 56),
        "joint_attention_dim": 4096,
    }
    changed = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2}
    assert tiny_settings(flux, {}) == flux | changed
