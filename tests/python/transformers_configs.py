"""A tiny config for every type that transformers has."""

import copy
import re

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

WORDS, WINDOW = 512, 8
HEAD_DIMS = (64, 128, None)  # tried in turn; None leaves the widths alone

LAYERS = re.compile(r"(.*_)?(n|num)_(\w+_)?layers?|(\w*coder_)?layers|depth|num_blocks")
HEADS = re.compile(r"(.*_)?(attention_heads|num_heads|n_heads?)")
HEAD_DIM = re.compile(r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels")
WIDTH = re.compile(
    r"(.*_)?(hidden_size|hidden_dim|d_model|embed_dim|embedding_(size|dim)|projection_dim)"
    r"|n_embd|emb_dim|dim|hidden_size_global|(.*_)?output_dim"
)
# A setting whose name matches is cut down to this.
LIMITS = {
    r".*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|d_ff|d_inner|mlp_dim|.*_lora_rank": 128,
    r".*vocab_size.*": WORDS,
    r"(.*_)?(n|num)_(\w+_)?experts|(.*_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": WINDOW,
    r"mamba_d_state|mamba_chunk_size|(ssm_)?state_size": 16,
    r"max_source_positions|max_length": 48,
    r"num_queries|latent_query_num|num_denoising|num_filters|encoder_hash_byte_group_vocab": 16,
    r"base_channels|(.*_)?codebook_size|upsample_initial_channel": 64,
    r"linear_num_(key_|value_)?heads|index_n_heads|mm_tokens_per_image": 4,
    r"(linear_(key_|value_)?|index_)head_dim|qk_nope_head_dim": 64,
    r"max_position_embeddings": 1024,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# So is each number in these lists.
LIST_LIMITS = {r"depths|stage_num_blocks|num_block_repeats": 1, r"conv_dim": 32}
# These stand where a default config has None.
DEFAULTS = {
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
    "num_experts": 4,
    "top_k_experts": 2,
    "vocab_size": WORDS,
    "default_language": "en_XX",
    "image_token_index": 99,
    "video_token_index": 98,
    "prediction_length": 4,
    "vocabulary_map": {"<image>": 99, "<|extra_200|>": 98}
    | {f"IMGIMG{letter}Z": 300 + i for i, letter in enumerate("ABCDEFGH")}
    | {f"<|visual token {i:06}|>": 200 + i for i in range(64)},
}
RESNET = {
    "model_type": "resnet",
    "depths": [1] * 4,
    "hidden_sizes": [32] * 4,
    "out_indices": [2, 3, 4],
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [10, 10, 12]}
TILES = {"image_grid_pinpoints": [[112, 112]]}
CODEC = {"encoder_hidden_size": 4, "quantization_dim": 256}
SAM2 = {"prompt_encoder_config": {"image_size": 128}}
SAM2_VIDEO = SAM2 | {"image_size": 128, "memory_attention_rope_feat_sizes": [8, 8]}
SHAPES = ("vertical_long_to_small_conv", "horizontal_small_to_long_conv", "symmetric_conv_long")
POINTWISE = ["reduce_channel", "return_channel"]
POINTWISE += [f"{shape}_{reach}ratio" for shape in SHAPES for reach in ("long", "mid", "short")]
TEXT_FINDER = {
    "intraclass_block_config": {name: [1, 1, 0] for name in POINTWISE},
    "scale_factor_list": [1, 2, 4, 8],
    "kernel_list": [3, 2, 2],
}
SPARSE = {"indexer_budget": 8, "indexer_compress_ratio": 2, "indexer_head_dim": 64}
# What the rules get wrong, by model type.
SETTINGS = {
    "align": {"projection_dim": 640},
    "align_vision_model": {"depth_coefficient": 0.2},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "blt_global_transformer": {"encoder_cross_output_size": 256},
    "chameleon_vqgan": {"resolution": 64, "num_embeddings": 8},
    "clap_audio_model": {
        "hidden_size": 128,
        "patch_embeds_hidden_size": 16,
        "depths": [1] * 4,
        "num_attention_heads": [2] * 4,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [64, 128]},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_vl_hybrid": {"high_res_vision_config": {"global_attn_indexes": [1]}},
    "depth_pro": {
        "patch_size": 64,
        "intermediate_hook_ids": [1, 0],
        "intermediate_feature_dims": [32] * 2,
        "scaled_images_feature_dims": [32] * 3,
        "fusion_hidden_size": 32,
        "merge_padding_value": 0,
    },
    "edgetam": SAM2,
    "edgetam_video": SAM2_VIDEO
    | {
        "memory_attention_rope_k_sizes": [4, 4],
        "perceiver_resampler_num_latents": 16,
        "perceiver_resampler_num_latents_2d": 16,
        "perceiver_resampler_hidden_size": 64,
        "perceiver_resampler_num_attention_heads": 1,
    },
    "efficientloftr": {
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "intermediate_size": 256,
    },
    "emu3_vqgan": {"hidden_size": 64, "channel_multiplier": [1] * 4},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "esmfold2": {"single_inputs_size": 195, "num_loops": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 32}},
    "gemma4_unified_vision": {"output_proj_dims": 128},
    "glm5_next_text": {"index_kpool": 2},
    "glm_image_vqmodel": {"latent_channels": 128, "num_embeddings": 64},
    "granite4_vision": {
        "image_grid_pinpoints": [[128, 128]],
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1],
        "vision_feature_select_strategy": "full",
    },
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "higgs_audio_v2_tokenizer": {
        "semantic_sample_rate": 24000,
        "acoustic_model_config": {"encoder_hidden_size": 4, "decoder_hidden_size": 32},
        "semantic_model_config": {"conv_kernel": [20, 16], "conv_stride": [20, 16]},
    },
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None, "L_cycles": 1},
    "hunyuan_vl_text": {"rope_parameters": ROTARY},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "janus_vqgan": {"num_patches": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lightglue": {
        "descriptor_dim": 128,
        "intermediate_size": 256,
        "keypoint_detector_config": {"max_keypoints": 32},
    },
    "llama4_vision_model": {
        "intermediate_size": 512,
        "projector_input_dim": 128,
        "projector_output_dim": 128,
    },
    "llava_next": TILES,
    "llava_next_video": TILES,
    "llava_onevision": TILES,
    "lw_detr": {"projector_scale_factors": [1.0], "num_feature_levels": 1},
    "lw_detr_vit": {"image_size": 128, "num_windows": 4},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "mimi": {"upsample_groups": 128, "num_filters": 8, "codebook_dim": 256},
    "minicpmv4_6_vision": {"insert_layer_id": 0},
    "minimax_m3_vl": {"merged_hidden_size": 512},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 256},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_glimmer": {"out_hidden_size": 512},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 32, "chunk_size": 16},
    "neucodec": CODEC,
    "owlv2_text_model": {"max_position_embeddings": 32},
    "owlvit_text_model": {"max_position_embeddings": 32},
    "phi4_multimodal_audio": {
        "ext_pw_out_channel": 128,
        "depthwise_separable_out_channel": 128,
        "nemo_conv_channels": 32,
    },
    "pix2struct_text_model": {"initializer_range": 0.02},
    "pp_ocrv5_server_det": TEXT_FINDER,
    "pp_ocrv6_medium_det": TEXT_FINDER,
    "qwen2_5_omni_dit": {"block_size": WINDOW, "look_ahead_layers": [1]},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 96},
    "qwen3_omni_moe": {
        "code2wav_config": {"decoder_dim": 32, "upsample_rates": [2]},
        "talker_config": {"spatial_merge_size": 2},
    },
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 96},
    "qwen4_exp_text": SPARSE | {"indexer_n_heads": 2, "indexer_kv_heads": 1},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 128, "attention_window_size": WINDOW},
    "sam2": SAM2,
    "sam2_hiera_det_model": {
        "hidden_size": 32,
        "embed_dim_per_stage": [32, 64, 128, 256],
        "blocks_per_stage": [1, 1, 2, 1],
        "global_attention_blocks": [3],
        "image_size": 128,
    },
    "sam2_video": SAM2_VIDEO,
    "sam2_vision_model": {
        "backbone_channel_list": [256, 128, 64, 32],
        "fpn_hidden_size": 128,
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
    },
    "sam3_tracker_video": {"image_size": 56, "memory_attention_rope_feat_sizes": [4, 4]},
    "sam3_video": {
        "low_res_mask_size": 16,
        "score_threshold_detection": 0.0,
        "new_det_thresh": 0.0,
        "max_num_objects": 2,
    },
    "sam3_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sapiens2": {"num_key_value_heads_per_layer": None},
    "step3p5": {"sliding_window": WINDOW},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "vibevoice": {"diffusion_head_config": {"latent_size": 128}},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "vitpose_backbone": {"image_size": [64, 64]},
    "xcodec": {
        "codebook_dim": None,
        "acoustic_model_config": {"encoder_hidden_size": 4, "decoder_hidden_size": 32},
        "semantic_model_config": {"conv_kernel": [20, 16], "conv_stride": [20, 16]},
    },
    "xcodec2": CODEC,
    "zamba": {
        "attention_hidden_size": 256,
        "attention_head_dim": 128,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
    },
    "zamba2": {
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "attention_hidden_size": 256,
        "n_mamba_heads": 4,
        "mamba_headdim": 64,
        "hybrid_layer_ids": [1],
        "chunk_size": 16,
    },
}
# Given before shrinking: parts that have no default, and settings that others follow from.
BERT, VIT = {"model_type": "bert"}, {"model_type": "vit"}
DECODER = BERT | {"is_decoder": True, "add_cross_attention": True}
MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
PARTS = {
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "edgetam": {"vision_config": {"model_type": "sam2_vision_model"}},
    "edgetam_vision_model": {
        "backbone_config": {
            "model_type": "timm_wrapper",
            "architecture": "repvit_m1",
            "model_args": {"features_only": True, "out_indices": [0, 1, 2, 3]},
        }
    },
    "efficientloftr": {
        "hidden_size": 128,
        "out_features": [32, 32, 64, 128],
        "stage_num_blocks": [1] * 4,
        "num_attention_layers": 2,
    },
    "encoder-decoder": {"encoder": BERT, "decoder": DECODER},
    "gemma4": {"vision_config": {}},
    "gemma4_assistant": {"text_config": ASSISTANT | {"model_type": "gemma4_text"}},
    "gemma4_unified": {"vision_config": {}},
    "gemma4_unified_assistant": {"text_config": {"model_type": "gemma4_unified_text"}},
    "granite4_vision": {"text_config": {"model_type": "granite4_vision_text"}},
    "musicgen": MUSIC | {"decoder": {}},
    "musicgen_melody": MUSIC | {"decoder": {}},
    "rag": {"question_encoder": {"model_type": "dpr"}, "generator": {"model_type": "bart"}},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": DECODER},
    "vision-encoder-decoder": {"encoder": VIT, "decoder": DECODER},
    "vision-text-dual-encoder": {"vision_config": VIT, "text_config": BERT},
}


def _pick_layers(settings, count):
    """One layer of each kind, and at least two."""
    lists = {
        key: value
        for key, value in settings.items()
        if isinstance(value, (list, tuple)) and len(value) == count
    }
    kinds = [
        str([v[i] for key, v in lists.items() if re.search("type|rope", key)]) for i in range(count)
    ]
    picked = sorted({kinds.index(kind) for kind in kinds})[:4]
    picked = picked if len(picked) > 1 else [0, 1]
    return len(picked), {key: [value[i] for i in picked] for key, value in lists.items()}


def _narrow(settings, head_dim):
    heads = [v for key, v in settings.items() if HEADS.fullmatch(key) and type(v) is int]
    for key, value in settings.items():
        if value is None and key in ("head_dim", "num_key_value_heads"):
            value = 1
        if type(value) is not int or re.match("mamba|linear_|qk_|index_", key):
            continue
        if key.endswith(("key_value_heads", "kv_heads")):
            yield key, 2 if value in heads else 1
        elif HEADS.fullmatch(key):
            yield key, 2
        elif HEAD_DIM.fullmatch(key):
            yield key, head_dim
        elif WIDTH.fullmatch(key) and value:
            yield key, 2 * head_dim
    if settings.get("qk_rope_head_dim") and "qk_nope_head_dim" in settings:
        yield from {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "qk_head_dim": 64}.items()
        if "head_dim" in settings:
            yield "head_dim", 32


def _shrink(config, head_dim, special):
    """The settings of a smaller one. `special` collects the new numbers of special tokens."""
    settings = config.to_dict()
    small = dict(_narrow(settings, head_dim)) if head_dim else {}
    for key, value in settings.items():
        if isinstance(part := vars(config).get(key), transformers.PreTrainedConfig):
            from_timm = part.model_type == "timm_backbone"
            small[key] = RESNET if from_timm else _shrink(part, head_dim, special)
        elif value is None and key in DEFAULTS:
            small[key] = DEFAULTS[key]
        elif key == "rope_parameters" and "mrope_section" in (value or {}) and head_dim:
            pairs = int(head_dim * value.get("partial_rotary_factor", 1)) // 2
            third = pairs // 3
            small[key] = value | {"mrope_section": [third, third, pairs - 2 * third]}
        elif re.search("token_(id|index)$", key) and isinstance(value, (int, list)) and value:
            first = value[0] if isinstance(value, list) else value
            small[key] = first if first < 10 else special.setdefault(first, 100 + len(special))
        elif type(value) is not int:
            for pattern, most in LIST_LIMITS.items():
                if isinstance(value, (list, tuple)) and re.fullmatch(pattern, key):
                    small[key] = [min(x, most) for x in value]
        elif LAYERS.fullmatch(key) and value > 2 and not settings.get("out_indices"):
            count, lists = _pick_layers(settings, value)
            small |= {key: count, **lists}
        elif key in ("image_size", "img_size") and head_dim:
            patch = settings.get("patch_size")
            small[key] = 4 * patch if type(patch) is int and "depths" not in settings else 64
        for pattern, most in LIMITS.items():
            if type(value) is int and re.fullmatch(pattern, key):
                small[key] = min(small.get(key, value), value, most)
    if settings.pop("per_layer_config", None):
        small["global_head_dim"] = 128
    for key in ("_name_or_path", "output_attentions"):
        settings.pop(key, None)
    return _overlay(settings | small, SETTINGS.get(config.model_type, {}), config.sub_configs)


def _overlay(settings, changes, parts):
    """A change to one of the parts keeps its other settings."""
    nested = {
        key: settings[key] | changes[key] for key in changes if key in parts and settings.get(key)
    }
    return settings | changes | nested


def tiny_config(name, head_dim):
    kind = CONFIG_MAPPING[name]
    settings = _shrink(kind(**copy.deepcopy(PARTS.get(name, {}))), head_dim, {})
    if name.startswith("edgetam"):  # from_dict also makes the default, which needs the model hub
        return kind(**copy.deepcopy(settings))
    return kind.from_dict(copy.deepcopy(settings))
