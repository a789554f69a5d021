"""Inputs for the model types whose forward is too particular to guess at."""

import contextlib
import sys

import torch

BATCH, LENGTH, TARGET = 2, 24, 20


def words(*shape):
    return torch.randint(10, 60, shape)


def _states(width, length=LENGTH):
    return torch.randn(BATCH, length, width)


def _maps(width, side):
    return torch.randn(BATCH, width, side, side)


def _patches(c, count):
    return torch.randn(count, c.temporal_patch_size, c.patch_size, c.patch_size, c.num_channels)


def _additive(real):
    seen = real[:, None, None].expand(-1, 1, real.shape[1], -1).tril()
    return torch.where(seen == 1, 0, torch.finfo(torch.bfloat16).min)


def _class_beside(model, suffix):
    source = vars(sys.modules[type(model).__module__])
    return next(x for name, x in source.items() if name.endswith(suffix))


def prompt(token, counts):
    first, second = (torch.full((count,), token) for count in counts)
    return torch.cat([words(3), first, words(2), second, words(12)])[None]


# ---- Plain and padded. Each takes the config, and a function from a length to its mask. ----


def _assistant(c, real):
    def cached(kind):
        layer = c.text_config.per_layer_config[c.text_config.layer_types.index(kind)]
        shape = (BATCH, layer.num_key_value_heads, LENGTH, layer.head_dim)
        return torch.randn(shape), torch.randn(shape)

    return {
        "inputs_embeds": _states(2 * c.backbone_hidden_size, 1),
        "shared_kv_states": {kind: cached(kind) for kind in c.text_config.layer_types},
        "attention_mask": real(LENGTH),
    }


def _codec(c, real):
    width = c.semantic_model_config.feature_projection_input_dim
    return {
        "input_values": torch.randn(BATCH, 1, LENGTH * c.hop_length),
        "input_features": _states(width),
        "input_features_mask": real(LENGTH),
    }


def _omni(c, real):
    return {
        "input_ids": words(BATCH, LENGTH),
        "inputs_embeds": _states(c.talker_config.get_text_config().hidden_size),
        "attention_mask": real(LENGTH),
    }


def _protein(c, real):
    places = torch.arange(LENGTH).repeat(BATCH, 1)
    residues = places.repeat_interleave(2, 1)
    return {
        "input_ids": words(BATCH, LENGTH) // 3,
        **dict.fromkeys(("token_index", "residue_index"), places),
        **dict.fromkeys(("asym_id", "entity_id"), places // 10),
        **dict.fromkeys(("sym_id", "mol_type"), places * 0),
        "res_type": words(BATCH, LENGTH) // 3,
        "token_bonds": torch.zeros(BATCH, LENGTH, LENGTH, 1),
        "attention_mask": real(LENGTH).bool(),
        "atoms": {
            "ref_pos": _states(3, 2 * LENGTH),
            "ref_charge": torch.zeros(BATCH, 2 * LENGTH),
            "atom_attention_mask": real(2 * LENGTH).bool(),
            "ref_element": words(BATCH, 2 * LENGTH),
            "ref_atom_name_chars": words(BATCH, 2 * LENGTH, c.max_chars),
            "ref_space_uid": residues,
            "atom_to_token": residues,
        },
    }


def _robot(c, real):
    ids = words(BATCH, LENGTH + 32)
    ids[:, 22:38] = c.vlm_config.image_token_id
    side = c.vlm_config.vision_config.image_size
    return {
        "input_ids": ids,
        "action_embeds": _states(c.dit_config.hidden_size, 6),
        "pixel_values": torch.randn(BATCH, 1, 3, side, side),
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
        "attention_mask": real(LENGTH + 32),
    }


def _sam3_encoder(c, real):
    return {
        "vision_features": [_maps(c.hidden_size, 4)],
        "vision_pos_embeds": [_maps(c.hidden_size, 4)],
        "text_features": _states(c.hidden_size),
        "text_mask": real(LENGTH).bool(),
    }


def _sam3_decoder(c, real):
    return {
        "vision_features": _states(c.hidden_size, 16),
        "vision_pos_encoding": _states(c.hidden_size, 16),
        "spatial_shapes": torch.tensor([[4, 4]]),
        "text_features": _states(c.hidden_size),
        "text_mask": real(LENGTH).bool(),
    }


def _sam3_mask_decoder(c, real):
    return {
        "decoder_queries": _states(c.hidden_size, 6),
        "backbone_features": [_maps(c.hidden_size, side) for side in (16, 8, 4)],
        "encoder_hidden_states": _states(c.hidden_size, 16),
        "prompt_features": _states(c.hidden_size),
        "prompt_mask": real(LENGTH).bool(),
    }


def _segment(c, real):
    return {"pixel_values": _maps(3, c.prompt_encoder_config.image_size)}


def _video(c, real):
    return {"video": torch.randn(3, 3, c.image_size, c.image_size)}


OWN = {
    "blt_local_decoder": lambda c, real: {
        "inputs_embeds": _states(c.hidden_size),
        "patch_embeds": _states(c.hidden_size_global, 6),
        "attention_mask": _additive(real(LENGTH)),
    },
    "blt_local_encoder": lambda c, real: {
        "input_ids": words(BATCH, LENGTH),
        "patch_ids": torch.arange(LENGTH).repeat(BATCH, 1) // 4,
        "num_patches": LENGTH // 4,
        "attention_mask": _additive(real(LENGTH)),
    },
    "bridgetower_vision_model": lambda c, real: {"image": _maps(3, c.image_size)},
    "clap": lambda c, real: {
        "input_ids": words(BATCH, LENGTH),
        "input_features": _states(c.audio_config.num_mel_bins)[:, None],
        "attention_mask": real(LENGTH),
    },
    "depth_pro": lambda c, real: {"pixel_values": _maps(3, 4 * c.patch_size)},
    "dia_decoder": lambda c, real: {
        "input_ids": words(BATCH, LENGTH, c.num_channels),
        "attention_mask": real(LENGTH),
        "encoder_hidden_states": _states(c.cross_hidden_size, TARGET),
        "encoder_attention_mask": real(TARGET),
    },
    "edgetam": _segment,
    "edgetam_video": _video,
    "efficientloftr": lambda c, real: {"pixel_values": torch.randn(BATCH, 2, 3, 128, 128)},
    "esmfold2": _protein,
    "florence_vision": lambda c, real: {"hidden_states": _maps(3, 64)},
    "fun_asr_nano_encoder": lambda c, real: {
        "input_features": _states(c.input_size),
        "input_features_mask": real(LENGTH),
    },
    "gemma3n_audio": lambda c, real: {
        "audio_mel": _states(c.input_feat_size, 96),
        "audio_mel_mask": real(96) == 0,
    },
    "gemma4_assistant": _assistant,
    "gemma4_unified_assistant": _assistant,
    "glm_image_vqmodel": lambda c, real: {"hidden_states": _maps(c.latent_channels, 4)},
    "idefics2_perceiver": lambda c, real: {
        "context": _states(c.hidden_size),
        "attention_mask": real(LENGTH),
    },
    "inkling_audio": lambda c, real: {"audio_input_ids": words(BATCH, LENGTH, c.n_mel_bins) // 4},
    "inkling_vision": lambda c, real: {"pixel_values": _patches(c, 12)},
    "higgs_audio_v2_tokenizer": lambda c, real: {"input_values": torch.randn(BATCH, 1, 9600)},
    "lightglue": lambda c, real: {"pixel_values": torch.randn(BATCH, 2, 3, 64, 64)},
    "lw_detr_vit": lambda c, real: {"hidden_states": torch.randn(c.num_windows, 16, c.hidden_size)},
    "minicpmv4_6_vision": lambda c, real: {
        "pixel_values": torch.randn(1, 3, c.patch_size, 64 * c.patch_size),
        "target_sizes": torch.tensor([[4, 8], [4, 8]]),
    },
    "moshi_depth": lambda c, real: {
        "input_ids": words(BATCH, c.num_codebooks),
        "last_hidden_state": _states(c.input_size, c.num_codebooks),
        "attention_mask": real(c.num_codebooks),
    },
    "muse_glimmer_assistant": lambda c, real: {
        "noise_embeds": _states(c.hidden_size, 4),
        "context_hidden_states": _states(c.hidden_size * len(c.target_layer_ids)),
        "attention_mask": real(LENGTH + 4),
    },
    "neucodec": _codec,
    "phi4_multimodal_audio": lambda c, real: {
        "hidden_states": _states(c.input_size, 96),
        "mask": real(96),
    },
    "pi0": _robot,
    "qwen2_5_omni": _omni,
    "qwen2_5_omni_audio_encoder": lambda c, real: {
        "input_features": torch.randn(c.num_mel_bins, 80),
        "feature_lens": torch.tensor([48, 32]),
    },
    "qwen2_5_omni_bigvgan": lambda c, real: {"mel_spectrogram": torch.randn(BATCH, c.mel_dim, 4)},
    "qwen2_5_omni_dit": lambda c, real: {
        "hidden_states": _states(c.mel_dim, LENGTH * c.repeats),
        "condition_vector": _states(c.mel_dim),
        "speaker_embedding": _states(c.enc_emb_dim, LENGTH * c.repeats),
        "quantized_code": words(BATCH, LENGTH),
        "time_step": torch.rand(BATCH),
    },
    "qwen2_5_omni_token2wav": lambda c, real: {
        "code": words(1, LENGTH),
        "conditioning": torch.randn(1, c.dit_config.enc_emb_dim),
        "reference_mel": torch.randn(1, LENGTH, c.dit_config.mel_dim),
        "num_steps": 2,
    },
    "qwen3_asr_encoder": lambda c, real: {
        "input_features": torch.randn(BATCH, c.num_mel_bins, 4 * c.n_window),
        "input_features_mask": real(4 * c.n_window),
    },
    "qwen3_omni_moe": lambda c, real: (
        _omni(c, real) | {"codes": words(1, c.code2wav_config.num_quantizers, LENGTH)}
    ),
    "rag": lambda c, real: {
        "context_input_ids": words(BATCH, LENGTH),
        "context_attention_mask": real(LENGTH),
        "doc_scores": torch.randn(1, BATCH),
        "decoder_input_ids": words(1, TARGET),
        "n_docs": BATCH,
    },
    "sam2": _segment,
    "sam2_video": _video,
    "sam3_detr_decoder": _sam3_decoder,
    "sam3_detr_encoder": _sam3_encoder,
    "sam3_lite_text_detr_decoder": _sam3_decoder,
    "sam3_lite_text_detr_encoder": _sam3_encoder,
    "sam3_lite_text_mask_decoder": _sam3_mask_decoder,
    "sam3_mask_decoder": _sam3_mask_decoder,
    "sam3_tracker_video": _video,
    "sam3_video": lambda c, real: (
        {"input_ids": words(BATCH, LENGTH), "attention_mask": real(LENGTH)} | _video(c, real)
    ),
    "voxtral_realtime": lambda c, real: {
        "input_ids": words(BATCH, LENGTH),
        "input_features": torch.randn(
            BATCH, c.audio_config.num_mel_bins, 2 * c.downsample_factor * LENGTH
        ),
        "attention_mask": real(LENGTH),
    },
    "voxtral_realtime_text": lambda c, real: {
        "input_ids": words(BATCH, LENGTH),
        "t_cond": torch.randn(1, 1, c.hidden_size),
    },
    "xcodec": lambda c, real: {"input_values": torch.randn(BATCH, 1, 4000)},
    "xcodec2": _codec,
}


# ---- Two images. Each takes the config. ----


def _glm_images(c):
    ids = prompt(c.image_token_id, (18, 34))
    ids[0, [3, 23]], ids[0, [20, 56]] = c.image_start_token_id, c.image_end_token_id
    return {
        "input_ids": ids,
        "pixel_values": torch.randn(48, 3 * c.vision_config.patch_size**2),
        "image_grid_thw": torch.tensor([[1, 4, 4], [1, 4, 8], [1, 2, 2]]),  # the last is to be made
    }


OWN_IMAGES = {
    "colqwen2": lambda c: {
        "input_ids": prompt(c.vlm_config.image_token_id, (4, 8)),
        "pixel_values": _states(6 * c.vlm_config.vision_config.patch_size**2, 32),
        "image_grid_thw": torch.tensor([[1, 4, 4], [1, 4, 8]]),
    },
    "glm_image": _glm_images,
    "granite4_vision": lambda c: {
        "input_ids": prompt(c.image_token_id, (24, 14)),
        "pixel_values": torch.randn(2, 5, 3, 64, 64),
        "image_sizes": torch.tensor([[64, 64], [32, 64]]),
    },
    "inkling_mm_model": lambda c: {
        "input_ids": prompt(c.image_token_id, (4, 8)),
        "pixel_values": _patches(c.vision_config, 12),
    },
    "neomme": lambda c: {
        "input_ids": prompt(c.image_token_id, (16, 32)),
        "pixel_values": torch.randn(48, 3 * c.patch_size**2),
    },
    "udop": lambda c: {
        "input_ids": words(BATCH, LENGTH),
        "bbox": torch.zeros(BATCH, LENGTH, 4),
        "pixel_values": _maps(3, c.image_size),
        "decoder_input_ids": words(BATCH, TARGET),
    },
}


# ---- Generating. These take only so many tokens in all, so their prompts are cut short. ----

PROMPT_LENGTHS = {
    "moshi_depth": {"input_ids": 1, "last_hidden_state": 1, "attention_mask": 1},
    "voxtral_realtime": {"input_ids": 16, "attention_mask": 16},
}


# ---- Models that need more than one call with tensors ----


def _session(model, video):
    places = ("inference_device", "inference_state_device", "video_storage_device")
    return _class_beside(model, "InferenceSession")(
        video, *video.shape[2:], dtype=video.dtype, **dict.fromkeys(places, video.device)
    )


def _track_a_point(model, video):
    """The frames after the first attend to the memory of those before."""
    session = _session(model, video)
    point = {
        "point_coords": video.new_full((1, 1, 1, 2), 20),
        "point_labels": torch.ones(1, 1, 1, dtype=torch.int),
    }
    session.add_point_inputs(session.obj_id_to_idx(1), 0, point)
    session.obj_with_new_inputs = [1]
    return [model(session, frame_idx=frame) for frame in range(len(video))]


def _track_a_phrase(model, video, input_ids, attention_mask):
    session = _session(model, video)
    phrase = session.add_prompt("")
    session.prompt_input_ids[phrase] = input_ids[-1:]
    session.prompt_attention_masks[phrase] = attention_mask[-1:]
    # What it returns has passed thresholds, so take what its detector and tracker give.
    outputs = []
    with contextlib.ExitStack() as hooks:
        for part in (model.detector_model, model.tracker_model):
            hooks.enter_context(part.register_forward_hook(lambda *call: outputs.append(call[-1])))
        for frame in range(len(video)):
            model(session, frame_idx=frame)
    return outputs


def _fold(model, atoms, **inputs):
    return model(atom_inputs=_class_beside(model, "AtomInputs")(**atoms), **inputs)


def _draft(model, **inputs):
    cache = _class_beside(model, "DFlashCache")(config=model.config)
    cache.set_previous_accepted_tokens(inputs["context_hidden_states"].shape[1])
    return model(past_key_values=cache, **inputs)


def _think_and_talk(model, input_ids, inputs_embeds, attention_mask, codes=None):
    """It has no forward, so run its parts."""
    return [
        model.thinker(input_ids=input_ids, attention_mask=attention_mask),
        model.talker.model(inputs_embeds=inputs_embeds, attention_mask=attention_mask),
        None if codes is None else model.code2wav(codes),
    ]


CALLERS = {
    "edgetam_video": _track_a_point,
    "esmfold2": _fold,
    "glm_image_vqmodel": lambda model, **inputs: model.encode(**inputs),  # it has no forward
    "muse_glimmer_assistant": _draft,
    "qwen2_5_omni": _think_and_talk,
    "qwen3_omni_moe": _think_and_talk,
    "sam2_video": _track_a_point,
    "sam3_tracker_video": _track_a_point,
    "sam3_video": _track_a_phrase,
}
