"""Inputs for any transformers model, chosen by the parameters of its forward.

A case offers several guesses at its inputs. The first that eager attention takes is the one used.
"""

import contextlib
import inspect
from collections.abc import Mapping

import torch
from torch.utils._pytree import tree_map_only
from transformers_inputs import (
    BATCH,
    CALLERS,
    LENGTH,
    OWN,
    OWN_IMAGES,
    PROMPT_LENGTHS,
    TARGET,
    prompt,
    words,
)

SCENARIOS = ("plain", "padded", "packed", "images", "prefix", "generating")


def _setting(config, *names, default=None):
    found = (getattr(config, name, None) for name in names)
    return next((x for x in found if x), default)


def _side(size):
    return size if isinstance(size, int) else size[-1]


def _real(length, side):
    real = torch.arange(length) < torch.tensor([[length], [length * 5 // 8]])
    return (real.flip(1) if side == "left" else real).long()


def _parameters(model):
    return set(inspect.signature(model.forward).parameters)


# ---- Guesses ----


def _pictures(model):
    """Two images, of different shapes where the layout allows it."""
    taken = _parameters(model)
    config = _setting(model.config, "vlm_config", default=model.config)
    vision = _setting(config, "vision_config", "backbone_config", "encoder", default=config)
    patch = _side(_setting(vision, "patch_size", default=16))
    side = _side(_setting(model.config, "image_size") or _setting(vision, "image_size") or 64)
    colours = _setting(vision, "num_channels", "in_channels", default=3)
    colours = colours if isinstance(colours, int) else 3
    names = ("pixel_values", "pixel_values_images", "pixel_values_videos")
    name = next((x for x in names if x in taken), "hidden_states")

    if grid := next((x for x in ("image_grid_thw", "grid_thw") if x in taken), None):
        frames = _setting(vision, "temporal_patch_size", "patch_temporal", default=1)
        grids = {grid: torch.tensor([[1, 4, 4], [1, 4, 8]])}
        for merge in taken & {"merge_sizes", "image_merge_sizes"}:
            grids[merge] = torch.tensor([2, 2])
        for shape in (
            (48, colours * frames * patch**2),
            (48, colours * patch**2),
            (48, colours, patch, patch),
            (1, 48, colours, patch, patch),
        ):
            yield {name: torch.randn(shape), **grids}
    if "flattened_patches" in taken:
        places = torch.cartesian_prod(torch.arange(1.0, 5), torch.arange(1.0, 7)).repeat(2, 1, 1)
        width = vision.patch_embed_hidden_size
        yield {"flattened_patches": torch.cat([places, torch.randn(2, 24, width)], -1)}
    if name == "hidden_states":
        return
    if "spatial_shapes" in taken:
        real = (torch.arange(16) < torch.tensor([[16], [8]])).long()
        yield {
            name: torch.randn(2, 16, colours * patch**2),
            "spatial_shapes": torch.tensor([[4, 4], [2, 4]]),
            "pixel_attention_mask": real,
        }
    for places in taken & {"image_position_ids", "pixel_position_ids"}:
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(2, 1, 1)
        grid[1, 18:] = -1
        for size in (patch, _setting(vision, "model_patch_size", default=patch)):
            yield {name: torch.randn(2, 36, colours * size**2), places: grid}
    if "aspect_ratio_ids" in taken:
        tiles = vision.max_num_tiles
        yield {
            name: torch.randn(2, 1, tiles, colours, side, side),
            "aspect_ratio_ids": torch.ones(2, 1).long(),
            "aspect_ratio_mask": (torch.arange(tiles) < 2).long().repeat(2, 1, 1),
        }
    frames = _setting(vision, "num_frames", "frames_per_clip", default=2)
    for shape in ((2,), (2, frames), (2, 1), (2, 5), (2 * frames,)):
        pixels = {name: torch.randn(*shape, colours, side, side)}
        if "image_attention_mask" in taken and len(shape) == 2:
            yield pixels | {"image_attention_mask": torch.randint(2, (2, LENGTH, shape[1]))}
        if "image_embeds_position_mask" in taken:
            queries = torch.arange(LENGTH) < model.config.latent_query_num
            pixels["image_embeds_position_mask"] = queries.repeat(2, 1)
        if "high_res_pixel_values" in taken:
            large = config.high_res_vision_config.image_size
            pixels["high_res_pixel_values"] = torch.randn(2, colours, large, large)
        if "qformer_input_ids" in taken:
            pixels["qformer_input_ids"] = words(2, 6)
        if "image_sizes" in taken:
            yield pixels | {"image_sizes": torch.tensor([[side, side], [side // 2, side]])}
        yield pixels
    if side < 224:
        yield {name: torch.randn(2, colours, 224, 224)}


def _signals(model):
    """Sound, time series and embeddings."""
    taken, config = _parameters(model), model.config
    if "input_values" in taken:
        for shape in ((4000,), (1, 4000), (1, 24000)):
            yield {"input_values": torch.randn(BATCH, *shape)}
    audio = _setting(config, "audio_config", "encoder_config", "encoder", default=config)
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins = _setting(audio, *names, "feature_size", "input_size", default=80)
    for name in taken & {"input_features", "input_values"}:
        frames = _setting(audio, "max_source_positions", "max_length", default=48)
        shapes = (96, bins), (bins, 96), (bins, 2 * frames), (frames, bins), (96, 128), (96, 320)
        for shape in (*shapes, (1, 96, bins)):
            sound = {name: torch.randn(BATCH, *shape)}
            yield sound
            for mask in taken & {"input_features_mask", "audio_mel_mask"}:
                yield from (sound | {mask: _real(length, "right").bool()} for length in shape)
            if "feature_lens" in taken:
                yield {name: torch.randn(bins, 160), "feature_lens": torch.tensor([100, 60])}
    if "returns_to_go" in taken:
        widths = {"states": config.state_dim, "actions": config.act_dim, "returns_to_go": 1}
        steps = {name: torch.randn(BATCH, LENGTH, width) for name, width in widths.items()}
        yield steps | {"timesteps": words(BATCH, LENGTH)}
    if "past_time_features" in taken:
        past, future = config.context_length + max(config.lags_sequence), config.prediction_length
        yield {
            "past_values": torch.randn(BATCH, past),
            "past_time_features": torch.zeros(BATCH, past, 0),
            "past_observed_mask": torch.ones(BATCH, past),
            "future_values": torch.randn(BATCH, future),
            "future_time_features": torch.zeros(BATCH, future, 0),
        }
    elif "past_values" in taken:
        length = _setting(config, "context_length", default=32)
        for shape in ((length, 1), (length,)):
            series = {"past_values": torch.randn(BATCH, *shape)}
            yield series
        zeros = torch.zeros(BATCH, length)
        yield series | {"past_values_padding": zeros, "freq": zeros[:, :1].long()}
    for name in sorted(taken & {"inputs_embeds", "hidden_states", "query_embeds"}):
        width = _setting(config, "hidden_size", "d_model", default=128)
        yield {name: torch.randn(BATCH, LENGTH, width)}


def _sources(model):
    """What the model may take as its main input."""
    taken = _parameters(model)
    if "input_ids" in taken:
        text = {"input_ids": words(BATCH, LENGTH)}
        if "qformer_input_ids" in taken:
            text["qformer_input_ids"] = words(BATCH, 6)
        if "bbox" in taken:
            text["bbox"] = torch.zeros(BATCH, LENGTH, 4, dtype=torch.long)
        yield text
        yield from (text | other for other in _pictures(model))
        yield from (text | other for other in _signals(model))
    yield from _pictures(model)
    yield from _signals(model)


def _plain(model):
    if own := OWN.get(model.config.model_type):
        yield own(model.config, lambda length: torch.ones(BATCH, length, dtype=torch.long))
        return
    taken = _parameters(model)
    for inputs in _sources(model):
        if "decoder_input_ids" in taken:
            yield inputs | {"decoder_input_ids": words(BATCH, TARGET)}
        yield inputs
        if "encoder_hidden_states" in taken:
            width = _setting(model.config, "encoder_hidden_size", "hidden_size", default=128)
            yield inputs | {"encoder_hidden_states": torch.randn(BATCH, 18, width)}


def _padded(model, plain, side):
    if own := OWN.get(model.config.model_type):
        masks = []
        inputs = own(model.config, lambda length: masks.append(length) or _real(length, side))
        if masks:
            yield inputs
            return
    main = next(iter(plain.values()))
    if "pixel_mask" in _parameters(model) and "input_ids" not in plain and side == "right":
        yield plain | {
            "pixel_mask": _real(main.shape[-1], side)[:, None].repeat(1, main.shape[-2], 1)
        }
    if main.dim() > 3:
        return
    for name in sorted(_parameters(model) & {"attention_mask", "padding_mask"}):
        for length in dict.fromkeys(main.shape[1:]):
            masks = {name: _real(length, side)}
            if "decoder_input_ids" in plain and "decoder_attention_mask" in _parameters(model):
                yield plain | masks | {"decoder_attention_mask": _real(TARGET, side)}
            yield plain | masks


def _packed(model, plain, rows):
    if "position_ids" in _parameters(model) and plain.keys() & {"input_ids", "inputs_embeds"}:
        positions = torch.tensor([[*range(15), *range(9)], [*range(4), *range(20)]])
        inputs = plain | {"position_ids": positions}
        inputs = tree_map_only(torch.Tensor, lambda x: x[:rows], inputs)
        inputs.pop("attention_mask", None)
        yield inputs | {"use_cache": False}
        yield inputs


def _image_token_counts(model, pictures):
    """Guesses at how many tokens stand for each of the two images."""
    with contextlib.suppress(Exception), torch.no_grad():
        found = model.get_image_features(**pictures)
        found = getattr(found, "pooler_output", found)
        if not isinstance(found, torch.Tensor) and len(found) == 2:
            yield [x[..., 0].numel() for x in found]
        else:
            count = sum(x[..., 0].numel() for x in found)
            yield [count // 2, count - count // 2]
    if queries := _setting(model.config, "num_query_tokens"):
        yield from ([queries * frames] * 2 for frames in (1, 2))
    yield from ([count] * 2 for count in (4, 16, 1))


def _images(model):
    """Both images in one prompt where the model has a token for them, or else as a batch."""
    taken = _parameters(model)
    if own := OWN_IMAGES.get(model.config.model_type):
        yield own(model.config)
        return
    if model.config.model_type in OWN:  # its plain case has any images that it takes
        return
    config = _setting(model.config, "vlm_config", default=model.config)
    token = _setting(config, "image_token_id", "image_token_index")
    token = token or _setting(getattr(model, "vocabulary_mapping", None), "image_token_id")
    for pictures in _pictures(model):
        if token and "input_ids" in taken:
            for counts in _image_token_counts(model, pictures):
                ids = prompt(token, counts)
                inputs = {"input_ids": ids, **pictures}
                if "decoder_input_ids" in taken:
                    inputs["decoder_input_ids"] = words(1, TARGET)
                kinds = taken & {"token_type_ids", "mm_token_type_ids"}
                yield inputs | {name: (ids == token).long() for name in kinds}
        elif "input_ids" in taken:
            yield {"input_ids": words(BATCH, LENGTH), **pictures}
        elif "decoder_input_ids" in taken:
            yield {**pictures, "decoder_input_ids": words(BATCH, TARGET)}
        else:
            yield pictures


def _prefix_by_token_types(model, plain, value):
    for name in sorted(_parameters(model) & {"token_type_ids", "mm_token_type_ids"}):
        if "input_ids" in plain:
            prefix = torch.arange(LENGTH) < torch.tensor([[10], [5]])
            yield plain | {name: (prefix == value).long()}


def _prefix_by_mask(model, plain):
    if "attention_mask" in _parameters(model) and list(plain) == ["input_ids"]:
        places = torch.arange(LENGTH)
        seen = (places <= places[:, None]) | (places < torch.tensor([10, 5]).view(2, 1, 1, 1))
        yield plain | {"attention_mask": torch.where(seen, 0, torch.finfo(torch.bfloat16).min)}


def _generating(model, inputs, options):
    lengths = PROMPT_LENGTHS.get(model.config.model_type, {})
    inputs = inputs | {name: inputs[name][:, -length:] for name, length in lengths.items()}
    yield {k: x for k, x in inputs.items() if not k.startswith("decoder_")} | options


def plain_case(model):
    return _plain(model)


def forward_cases(model, plain):
    """By "scenario" or "scenario, detail"."""
    return {
        "padded, right": _padded(model, plain, "right"),
        "padded, left": _padded(model, plain, "left"),
        "packed, one row": _packed(model, plain, 1),
        "packed, two rows": _packed(model, plain, 2),
        "images": _images(model),
        "prefix, type 0": _prefix_by_token_types(model, plain, False),
        "prefix, type 1": _prefix_by_token_types(model, plain, True),
        "prefix, own mask": _prefix_by_mask(model, plain),
    }


def generation_cases(model, found):
    """`found` has the inputs of the forward cases that ran."""
    cases = {}
    for detail, case, options in (
        ("plain", "plain", {}),
        ("padded", "padded, left", {}),
        ("static", "padded, left", {"cache_implementation": "static"}),
        ("images", "images", {}),
    ):
        if case in found:
            cases[f"generating, {detail}"] = _generating(model, found[case], options)
    return cases


# ---- Running ----


def _tensors(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    if isinstance(output, Mapping):
        output = [x for name, x in output.items() if "attentions" not in name]
    return (
        [x for part in output for x in _tensors(part)] if isinstance(output, (list, tuple)) else []
    )


def _generate(model, inputs):
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 1
    steps = []
    with model.register_forward_hook(lambda *call: steps.append(call[-1])):
        output = model.generate(
            **inputs,
            max_new_tokens=3,
            do_sample=False,
            num_beams=1,
            prefix_allowed_tokens_fn=lambda row, so_far: [10 + len(so_far) % 50 + row],  # one text
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
    if not hasattr(output, "logits"):  # transducers return only what they chose
        return [step.logits for step in steps]
    return [torch.stack(output.logits)]


def run(model, case, inputs):
    like = next(model.parameters())
    inputs = tree_map_only(
        torch.Tensor,
        lambda x: x.to(like.device, like.dtype if x.is_floating_point() else None, copy=True),
        inputs,
    )
    for module in model.modules():
        if hasattr(module, "rope_deltas"):  # Qwen's models keep these from the call before
            module.rope_deltas = None
    torch.manual_seed(0)
    with torch.no_grad():
        if case.startswith("generating"):
            outputs = _generate(model, inputs)
        elif call := CALLERS.get(model.config.model_type):
            outputs = _tensors(call(model, **inputs))
        else:
            outputs = _tensors(model(**inputs))
    return [x.float().cpu() for x in outputs]
