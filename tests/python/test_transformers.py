"""Small models on flashgen in bf16: at most twice as far from fp32 eager as bf16 eager is."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from conftest import WHOLE_SWEEPS
from unfused import DEVICE, draw, ints

import flashgen

pytestmark = pytest.mark.usefixtures("device")

LENGTH, WORDS = 40, 97
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.08,  # scores large enough for a wrong mask or cap to show
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 64}
DECODERS = {
    "gpt2": SMALL,
    "llama": GROUPED,
    "gemma2": {
        **GROUPED,
        "sliding_window": 9,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 48,
    },
    # Every token takes both experts, so that no rounding changes a route.
    "gpt_oss": {**GROUPED, "sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}
CHUNKED = {
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": 7,
        "no_rope_layer_interval": 2,
        "intermediate_size_mlp": 128,
        "moe_layers": [],
    }
}
ENCODERS = {"bert": SMALL, "vit": {**SMALL, "image_size": 24, "patch_size": 4}}
HEADS = {"bert": "AutoModelForMaskedLM", "vit": "AutoModelForImageClassification"}


def build(name):
    """The same weights on flashgen in bf16, and on eager in bf16 and fp32."""
    flashgen.register_transformers()
    auto = getattr(transformers, HEADS.get(name, "AutoModelForCausalLM"))
    config = transformers.AutoConfig.for_model(name, **(DECODERS | CHUNKED | ENCODERS)[name])
    config.num_labels = WORDS
    torch.manual_seed(0)
    models = [
        auto.from_config(
            copy.deepcopy(config),
            attn_implementation=kind,
            experts_implementation="eager",
            dtype=dtype,
        )
        for kind, dtype in [
            ("flashgen", torch.bfloat16),
            ("eager", torch.bfloat16),
            ("eager", torch.float32),
        ]
    ]
    assert models[0].config._attn_implementation == "flashgen"
    weights = models[0].state_dict()
    for key in weights:
        if key.endswith("sinks"):
            weights[key].normal_(2, 1)
    for model in models:
        model.load_state_dict(weights)
    return [model.to(DEVICE).eval() for model in models]


def tokens(padding):
    ids = torch.randint(1, WORDS, (3, LENGTH), generator=torch.Generator().manual_seed(0))
    real = (
        torch.arange(LENGTH) < torch.tensor([LENGTH, 29, 6] if padding else [LENGTH] * 3)[:, None]
    )
    real = real.flip(1) if padding == "left" else real
    return (ids * real).to(DEVICE), real.to(DEVICE)


def assert_at_most_twice(what, ours, rough, exact):
    error, allowed = (float((x.double() - exact).norm()) for x in (ours, rough))
    print(f"{what}: {error / allowed:.2f} times the error of bf16 eager")
    assert error <= 2 * allowed, what


def logits_and_gradients(model, chosen, **inputs):
    logits = model(**inputs).logits[chosen].float()
    (logits * draw(logits.shape, seed=1)[0]).sum().backward()
    found = {"logits": logits.detach()}
    # A layer's weight and bias count as one, since a key bias has no gradient but rounding errors.
    for name, layer in model.named_modules():
        if own := [p.grad.flatten() for p in layer.parameters(False) if p.grad is not None]:
            found[name] = torch.cat(own)
    return found


def compare(ours, rough, exact):
    for what in exact:
        assert_at_most_twice(what, ours[what], rough[what], exact[what])


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_logits_and_gradients(name, padding):
    ids, real = tokens(padding)
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    compare(*(logits_and_gradients(model, real, **inputs) for model in build(name)))


def test_images():
    (pixels,) = draw((3, 3, 24, 24))
    compare(*(logits_and_gradients(m, ..., pixel_values=pixels.to(m.dtype)) for m in build("vit")))


def generate(model, ids, real, **options):
    steps = model.generate(
        input_ids=ids,
        attention_mask=real.long(),
        max_new_tokens=4,
        prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far) + row],  # one text for all
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(steps.logits)


@pytest.mark.parametrize(
    ("padding", "cache"), [(None, None), ("left", None), ("right", None), ("left", "static")]
)
@pytest.mark.parametrize("name", DECODERS)
def test_cached_generation(name, padding, cache):
    ids, real = tokens(padding)

    def logits(model):
        steps = generate(model, ids, real, cache_implementation=cache, disable_compile=True)
        return steps[int(padding == "right") :]

    assert_at_most_twice("generation", *map(logits, build(name)))


def test_chunks_with_a_static_cache():
    test_cached_generation(*CHUNKED, "left", "static")


@pytest.mark.parametrize("way", ["mask", "positions", "offsets"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_documents(name, way):
    ids, offsets = tokens(None)[0][:1], ints([0, 25, LENGTH])
    inputs = {"input_ids": ids, "position_ids": ints([[*range(25), *range(15)]]).long()}
    # With a cache, transformers' masks take no notice of the positions.
    extra = {"use_cache": way != "mask"}
    if way == "offsets":
        extra |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    ours, *eager = build(name)
    compare(
        logits_and_gradients(ours, ..., **inputs, **extra),
        *(logits_and_gradients(model, ..., **inputs, use_cache=False) for model in eager),
    )


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_model_compiles_whole(padding):
    ids, real = tokens(padding)
    inputs = {"input_ids": ids, "attention_mask": real if padding else None, "use_cache": False}
    ours, *eager = build("gemma2")
    ours.compile(fullgraph=True, backend="aot_eager")
    compare(*(logits_and_gradients(model, real, **inputs) for model in (ours, *eager)))


def test_an_encoder_compiles_whole():
    ours, *eager = build("bert")
    ours.compile(fullgraph=True, backend="aot_eager")
    compare(*(logits_and_gradients(x, ..., input_ids=tokens(None)[0]) for x in (ours, *eager)))


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
@pytest.mark.parametrize("way", ["padded", "packed"])
def test_masks_compile_for_any_length(way, whole):
    ours, *eager = build("llama")
    torch.compiler.reset()
    for part in [ours] if whole else ours.model.layers:
        part.compile(fullgraph=True, dynamic=True, backend="eager")
    for length in (LENGTH, 33):
        ids, real = (x[1:2, -length:] for x in tokens("left"))
        positions = torch.arange(length, device=DEVICE)[None] % 25
        inputs = {"attention_mask": real} if way == "padded" else {"position_ids": positions}
        with torch.no_grad():
            rough, exact = (model(ids, **inputs, use_cache=False).logits for model in eager)
            assert_at_most_twice(way, ours(ids, **inputs).logits, rough, exact)


@pytest.mark.parametrize("name", ["gemma2", *list(CHUNKED) * WHOLE_SWEEPS])
def test_compiled_steps_on_a_static_cache(name):
    ids, real = tokens("left")
    ours, *eager = build(name)
    torch.compiler.reset()
    compiling = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    compiling._compile_all_devices = True
    if name in CHUNKED:  # generate would not compile Llama 4
        ours.get_compiled_call = lambda _: torch.compile(ours, fullgraph=True, backend="eager")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    logits = generate(ours, ids, real, cache_implementation="static", compile_config=compiling)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert_at_most_twice("generation", logits, *(generate(x, ids, real) for x in eager))


def in_batches(model, prompts, **settings):
    """Greedy tokens, with so few a step that prompts are split, and share steps with decoding."""
    batching = transformers.ContinuousBatchingConfig(
        block_size=16, num_blocks=32, max_batch_tokens=24, **settings
    )
    greedy = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, batching, progress_bar=False)
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("name", ["llama", "gemma2", *["gpt_oss"] * WHOLE_SWEEPS])
def test_continuous_batching_matches_generate(name, launches, roomy):
    ids = tokens(None)[0]
    prompts = [ids[0], ids[1, :6], torch.cat([ids[0, :35], ids[2, :4]])]  # two share a prefix
    ours, rough, exact = build(name)
    batched = in_batches(ours, [prompt.tolist() for prompt in prompts])
    assert ours.config._attn_implementation == "flashgen"
    assert "forward" in launches
    assert ("decode" in launches) == (name == "llama")  # the others have windows, and so no table
    for prompt, generated in zip(prompts, batched, strict=True):
        # Where two logits nearly tie, eager attention itself picks another token in bf16.
        eager = (
            m.generate(prompt[None], max_new_tokens=5, do_sample=False) for m in (exact, rough)
        )
        assert generated in (x[0, len(prompt) :].tolist() for x in eager)


def test_continuous_batching_refuses_at_start_up():
    model = build("llama")[0]
    flashgen.set_variant(model, score_mod=lambda score, *_: score)
    with pytest.raises(ValueError, match="continuous batching takes no variant"):
        in_batches(model, [[1, 2]])
    flashgen.set_variant(model)
    with pytest.raises(ValueError, match=r"cannot serve LlamaForCausalLM .* torch\.float32"):
        in_batches(model.float(), [[1, 2]])
    assert model.config._attn_implementation == "flashgen"


def test_a_mask_of_the_callers_own():
    ids, (noise,) = tokens(None)[0], draw((3, 1, LENGTH, LENGTH))
    compare(
        *(
            logits_and_gradients(model, ..., input_ids=ids, attention_mask=noise.to(model.dtype))
            for model in build("llama")
        )
    )


def test_what_is_not_honoured_is_named():
    model = build("llama")[0]
    with pytest.raises(ValueError, match="cannot honour output_attentions"):
        model(tokens(None)[0], output_attentions=True)
    config = transformers.BloomConfig(n_layer=1, vocab_size=WORDS)
    with pytest.raises(ValueError, match=r"flashgen cannot serve BloomModel \(bloom\)"):
        transformers.AutoModel.from_config(config, attn_implementation="flashgen")
