"""A sample of the survey: a model type matches eager attention, or is refused by name."""

import random

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from conftest import WHOLE_SWEEPS
from transformers_models import TYPES
from transformers_survey import FAULTS, examine

# Each is here for the way in which its code treats masks, and must run that case.
SERVED = {
    "pixtral": "images",  # leaves its mask out for FlashAttention
    "qwen2_vl": "generating, images",  # passes the images' offsets
    "pegasus_x": "plain",  # has causal layers with is_causal=False
    "bigbird_pegasus": "padded, right",  # adds the mask to its scores itself
    "gemma3": "images",  # is bidirectional within an image
    "paligemma": "prefix, type 0",
    "hrm_text": "prefix, type 1",  # refuses FlashAttention
    "llama4_text": "generating, padded",  # has chunks
    "deepseek_v32": "padded, left",  # reads the mask, and passes sparse indices
    "minimax_m3_vl_text": "packed, one row",  # passes sparse blocks
    "diffusion_gemma_text": "packed, one row",  # always has a cache
    "clip": "padded, left",  # pools at a token that may see no key
    "git": "images",  # looks its layers up by the implementation's name
    "nemotron_asr_streaming_encoder": "padded, right",  # takes its mask for booleans
    "gemma4_assistant": "padded, left",  # flips its mask
    "muse_glimmer_assistant": "padded, left",  # has keys that are in no cache yet
    "pi0": "padded, right",  # has blocks after a cached prefix
}


@pytest.mark.parametrize(("name", "case"), SERVED.items())
def test_unusual_masks(name, case):
    result = examine(name, device=None)
    assert result["verdict"] == "matches", result
    assert case in result["cases"]


def test_a_layer_that_applies_a_boolean_mask_itself():
    result = examine("gemma4_audio", device=None)
    assert result["cases"]["plain"] == result["cases"]["padded, right"] == ("matches", "")


def test_a_seeded_sample():
    names = random.Random(0).sample(TYPES, 24)[: None if WHOLE_SWEEPS else 8]
    results = [examine(name, device=None) for name in names]
    assert not [result for result in results if result["verdict"] in FAULTS]
    assert sum(result["verdict"] == "matches" for result in results) >= len(results) // 2


@pytest.mark.parametrize("name", ["pixtral", "pegasus_x", "bigbird_pegasus"])
def test_on_the_kernels(name, device):
    result = examine(name, device)
    assert (result["verdict"], result["reason"]) == ("matches", "")
