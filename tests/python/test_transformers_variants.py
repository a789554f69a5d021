"""set_variant, against the same change made to eager attention."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from test_transformers import (
    LENGTH,
    assert_at_most_twice,
    build,
    compare,
    generate,
    logits_and_gradients,
    tokens,
)
from transformers.models.llama import modeling_llama
from unfused import DEVICE

import flashgen
from flashgen import _transformers_masks

pytestmark = pytest.mark.usefixtures("device")


def squeeze(slopes):
    """It would bring back a key that a finite mask has hidden."""
    return lambda score, b, h, q_idx, kv_idx: score.tanh() + slopes[h] * (q_idx % 5) * (kv_idx % 3)


def eager_with_mod(module, q, k, v, mask, scaling, **_):
    k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
    keys = torch.arange(k.shape[2], device=DEVICE)
    heads = torch.arange(q.shape[1], device=DEVICE)[:, None, None]
    s = squeeze(module.slopes)(q @ k.mT * scaling, None, heads, keys[-q.shape[2] :, None], keys)
    return ((s + mask).softmax(-1).to(v.dtype) @ v).transpose(1, 2), None


@pytest.fixture
def models(monkeypatch):
    """Each layer has slopes of its own to learn."""
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager_with_mod)
    built = build("llama")
    for model in built:
        for number, layer in enumerate(model.model.layers):
            slopes = torch.tensor([0.5, -0.25, 0.125, number], device=DEVICE)
            layer.self_attn.slopes = torch.nn.Parameter(slopes)
    for layer in built[0].model.layers:
        names = flashgen.set_variant(layer, score_mod=squeeze(layer.self_attn.slopes))
        assert names == ["self_attn"]
    return built


def test_logits_and_gradients_of_packed_documents(models):
    ids, real = (x[:1] for x in tokens(None))
    positions = torch.arange(LENGTH, device=DEVICE)[None] % 25
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    compare(*(logits_and_gradients(model, real, **inputs) for model in models))


def test_generating_under_a_mask_that_the_model_adds(models, monkeypatch):
    monkeypatch.setattr(_transformers_masks, "lazy_model_types", set())
    ids, real = (x[1:2] for x in tokens("left"))
    assert_at_most_twice("logits", *(generate(model, ids, real) for model in models))


def test_a_variant_is_never_ignored(models):
    ours, eager, _ = models
    ids, real = tokens(None)
    with pytest.raises(ValueError, match=r"takes no variant; give it to flashgen\.set_variant"):
        ours(ids, variant="mine.lua")
    with pytest.raises(ValueError, match='"eager" would ignore its variant'):
        flashgen.set_variant(eager, "mine.lua")
    with pytest.raises(ValueError, match="no layer that uses AttentionInterface"):
        flashgen.set_variant(ours.lm_head, "mine.lua")
    with pytest.raises(ValueError, match="wrong positions in a static cache"):
        generate(ours, ids, real, cache_implementation="static", disable_compile=True)

    switched = copy.deepcopy(ours)
    switched.set_attn_implementation("eager")
    with pytest.raises(ValueError, match='"eager" would ignore its variant'):
        switched(ids)
    assert len(flashgen.set_variant(switched)) == 2
    assert torch.equal(switched(ids).logits, eager(ids).logits)


def test_a_cache_that_has_dropped_keys_is_refused(models):
    config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=4)
    cache, rows = transformers.DynamicCache(config=config), torch.zeros(1, 2, 6, 64, device=DEVICE)
    for layer in range(2):
        cache.update(rows.bfloat16(), rows.bfloat16(), layer)
    with pytest.raises(ValueError, match="has dropped keys"):
        models[0](tokens(None)[0][:1, :1], past_key_values=cache)
