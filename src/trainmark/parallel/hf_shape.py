"""The shape of the built-in decoder that matches a Hugging Face config."""

import os
from pathlib import Path
from typing import Any

from trainmark.core.errors import RunError, UsageError, first_line, install_command
from trainmark.core.stalls import Deadline, StalledError

_KEYS = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim"),
    "vocab": ("vocab_size",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "top_k": ("num_experts_per_tok",),
}
_LEAST_CONFIG_S = 60.0  # importing transformers from a shared file system takes long
_NEEDED = ("layers", "hidden", "heads", "vocab")
_GATED_GELUS = ("gemma",)
"""A config does not say whether its MLP is gated. Those with SiLU are, and of the others these families."""


def read_config(name: str) -> Any:
    """Read a config from the hub or a folder. No weights are fetched, and no code from the hub is run."""
    try:
        import transformers
    except ImportError:
        raise UsageError(f"model=hf:{name} needs transformers; run {install_command('hf')}") from None
    if name.startswith((".", "/", "~")):
        name = str(Path(os.path.expanduser(name)).resolve())
        if not Path(name).exists():
            raise UsageError(f"there is no folder {name}; give a hub name, or a folder with config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(
            f"cannot read the config of hf:{name}: {first_line(error)} "
            "(give a hub name, or a folder with config.json)"
        ) from None
    return config


def _decoder_config(name: str) -> Any:
    """Read the config of a decoder, or of the decoder within a model that also takes images or sound."""
    config = read_config(name)
    from transformers.models.auto import modeling_auto as kinds

    text = config.get_text_config()
    # Encoders such as BERT have a causal head too, so they are told by their masked one.
    is_encoder = config.is_encoder_decoder or text.model_type in kinds.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if (
        is_encoder
        or not {config.model_type, text.model_type} & kinds.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    ):
        raise UsageError(
            f"model=hf:{name} is a {config.model_type} and no decoder, so trainmark's decoder cannot stand "
            "in for it; leave out parallel.tp, .pp, .cp and .ep, and when emulating, accelerator"
        )
    return text


def decoder_config(model: str, timeout_s: float) -> Any:
    """Read the decoder's config of `model=hf:NAME`, within a deadline."""
    deadline = Deadline(f"the config of {model}", max(timeout_s, _LEAST_CONFIG_S))
    try:
        return deadline.run(_decoder_config, model.removeprefix("hf:"))
    except StalledError as error:
        raise RunError(f"{error.strerror}; give a folder with config.json") from None


def shape_of(name: str, config: Any) -> dict[str, object]:
    """Return the `llm.` settings. `config` has the attributes of a transformers config."""
    shape = {key: value for key, names in _KEYS.items() if (value := _first(config, *names)) is not None}
    if lacking := [key for key in _NEEDED if key not in shape]:
        raise UsageError(
            f"model={name} has no {_KEYS[lacking[0]][0]} in its config; give model=llm and the llm. settings"
        )
    if shape.get("experts"):
        shape["ffn"] = _first(config, "moe_intermediate_size", *_KEYS["ffn"])
    else:
        shape.pop("top_k", None)
    if _first(config, "multi_query") and not _first(config, "new_decoder_architecture"):
        shape["kv_heads"] = 1
    activation = _first(config, "hidden_act", "hidden_activation", "activation_function")
    shape = {"ffn": 4 * shape["hidden"]} | {key: value for key, value in shape.items() if value is not None}
    shape["gated"] = activation in ("silu", "swish") or str(config.model_type).startswith(_GATED_GELUS)
    shape["tied"] = bool(_first(config, "tie_word_embeddings"))
    return {f"llm.{key}": value for key, value in shape.items()}


def _first(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)
