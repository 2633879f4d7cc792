"""Hugging Face architectures, built from their config with random weights."""

import inspect
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmark.core.errors import UsageError, first_line
from trainmark.training.torchapi import tensors_in

_AUDIO_SAMPLES = 16_000


def fetch_config(name: str) -> bytes:
    """Read a config from the hub or a folder. No weights are fetched, and no code from the hub is run."""
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f"model=hf:{name} needs transformers; in trainmark's folder, run: pip install '.[hf]'"
        ) from None
    if name.startswith((".", "/", "~")):
        name = str(Path(name).expanduser().resolve())
        if not Path(name).exists():
            raise UsageError(f"there is no folder {name}; give a hub name, or a folder with config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(
            f"cannot read the config of hf:{name}: {first_line(error)} "
            "(give a hub name, or a folder with config.json)"
        ) from None
    for part in _all_configs(config):
        for key in list(vars(part)):
            # Ranks that skipped different layers would wait in different collectives.
            if key.endswith("layerdrop"):
                setattr(part, key, 0.0)
        part.use_cache = False
        part.dtype = torch.float32
    return pickle.dumps(config)


def build(packed_config: bytes, batch_size: int, sequence_length: int) -> tuple[nn.Module, tuple[Any, ...]]:
    import transformers

    config = pickle.loads(packed_config)  # from fetch_config
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    model = next(filter(None, named), transformers.AutoModel.from_config)(config)
    return WithLoss(model), (_inputs(model, batch_size, sequence_length),)


class WithLoss(nn.Module):
    """Returns the cross-entropy of the model's logits, or the model's outputs if it has no logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor | list[torch.Tensor]:
        output = self.model(**inputs)
        logits = getattr(output, "logits", None)
        if logits is None or logits.shape[-1] == 1:
            return tensors_in(dict(output))
        logits = logits.flatten(0, -2)
        labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
        return functional.cross_entropy(logits, labels)


def _all_configs(config: Any) -> list[Any]:
    inner = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(part for each in inner if each is not None for part in _all_configs(each))]


def _lookup(config: Any, name: str, default: Any = None) -> Any:
    return next((value for part in _all_configs(config) if (value := getattr(part, name, None))), default)


def _inputs(model: Any, batch_size: int, sequence_length: int) -> dict[str, torch.Tensor]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    names = [model.main_input_name]
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    if "return_loss" in accepted and "pixel_values" in accepted:  # two towers, as in CLIP
        names = ["input_ids", "pixel_values"]
    return {name: _input(name, config, batch_size, sequence_length) for name in names}


def _input(name: str, config: Any, batch_size: int, sequence_length: int) -> torch.Tensor:
    if name.endswith("input_ids"):
        longest = _lookup(config, "max_position_embeddings") or _lookup(config, "max_target_positions", -1)
        if 0 < longest < sequence_length:
            raise UsageError(
                f"sequence_length={sequence_length} is more than this model's {longest} positions"
            )
        return torch.randint(_lookup(config, "vocab_size"), (batch_size, sequence_length))
    if name == "pixel_values":
        side = _lookup(config, "image_size", 224)
        shape = (side, side) if isinstance(side, int) else side
        return torch.randn(batch_size, _lookup(config, "num_channels", 3), *shape)
    if name == "input_values":
        return torch.randn(batch_size, _AUDIO_SAMPLES)
    if name == "input_features" and config.model_type == "whisper":
        return torch.randn(batch_size, config.num_mel_bins, 2 * config.max_source_positions)
    raise UsageError(
        f"trainmark cannot make up {name} for a {config.model_type} model; "
        "build the model and its inputs in a function, and give model=FILE.py:FUNC"
    )
