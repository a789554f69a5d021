"""Tiny random models of every type that transformers has."""

import copy
import importlib
import inspect
import re
import sys

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

TYPES = sorted(CONFIG_MAPPING_NAMES)
# Eager is broken for these, so "sdpa" stands in for it.
INVERTED = "it takes eager's additive mask for booleans, and hides the keys that it should see"
NAN = "its Parakeet encoder gives NaN on eager for a batch with padding"
NO_EAGER = {
    "canary": NAN,
    "cohere_asr": NAN,
    "gemma4_audio": INVERTED,
    "nemotron3_5_asr": INVERTED,
    "nemotron_asr_streaming": INVERTED,
    "nemotron_asr_streaming_encoder": INVERTED,
    "parakeet_ctc": NAN,
    "parakeet_encoder": NAN,
    "parakeet_rnnt": NAN,
    "parakeet_tdt": NAN,
    "qwen2_5_omni_dit": "it has no eager attention function",
}


def _mapped(name, *tables):
    for table in tables:
        found = getattr(modeling_auto, f"MODEL_{table}MAPPING_NAMES").get(name)
        found = found[0] if isinstance(found, tuple) else found
        if found and hasattr(transformers, found):
            return getattr(transformers, found)
    return None


def _unmapped(name):
    """The parts of composite models are in no table."""
    kind = CONFIG_MAPPING[name]
    source = importlib.import_module(kind.__module__.replace("configuration_", "modeling_"))
    found = [
        x
        for x in vars(source).values()
        if inspect.isclass(x)
        and issubclass(x, transformers.PreTrainedModel)
        and x.forward is not torch.nn.Module.forward
        and (x.config_class is kind or _config_annotation(x) is kind)
    ]
    if not found:
        raise LookupError("no model class takes this config; it is a part of another type")
    return min(found, key=lambda x: len(x.__name__))


def _config_annotation(model_class):
    return getattr(inspect.signature(model_class).parameters.get("config"), "annotation", None)


def model_classes(name):
    """The bare model, and the one that generates or None."""
    heads = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
    generator = _mapped(name, *(f"FOR_{head}_" for head in heads))
    if name.startswith("musicgen"):  # the tables give their decoders
        return _unmapped(name), None
    if name in ("qwen2_5_omni", "qwen3_omni_moe"):
        return _mapped(name, "FOR_TEXT_TO_WAVEFORM_"), None
    bare = _mapped(name, "") or generator or _unmapped(name)
    return bare, generator or (bare if bare.can_generate() else None)


def _construct(model_class, config, implementation):
    torch.manual_seed(0)
    return model_class._from_config(
        copy.deepcopy(config),
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    ).eval()


def outline(model_class, config, implementation):
    """The model without weights."""
    with torch.device("meta"), no_init_weights():
        return _construct(model_class, config, implementation)


def heeds_implementation(model):
    """Whether any of its layers comes from a file that could reach flashgen."""
    files = {sys.modules[c.__module__] for x in model.modules() for c in type(x).__mro__}
    return any(
        re.fullmatch(r"ALL_ATTENTION_FUNCTIONS|create_\w+_mask", name)
        for file in files
        if file.__name__.startswith("transformers.models.")
        for name in vars(file)
    )


def _reference(config):
    if config.model_type not in NO_EAGER:
        return "eager"
    if "encoder_config" in config.sub_configs:  # only that part is broken
        return dict.fromkeys(["", *config.sub_configs], "eager") | {"encoder_config": "sdpa"}
    return "sdpa"


def build_eager(model_class, config):
    """With scores large enough for a wrong mask to show, no closed gate, and weights in bf16."""
    model = _construct(model_class, config, _reference(config))
    with torch.no_grad():
        for x in model.parameters():
            if x.is_floating_point() and x.numel():
                if x.squeeze().dim() > 1:
                    x.normal_(0, x[0].numel() ** -0.5)
                else:
                    x.add_(torch.randn_like(x), alpha=0.2)
                x.copy_(x.bfloat16())
    return model


def build_flashgen(eager, config):
    model = _construct(type(eager), config, "flashgen")
    model.load_state_dict(eager.state_dict())
    return model
