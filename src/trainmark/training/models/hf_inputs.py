"""Random inputs that a Hugging Face model accepts, made from its config and the signature of `forward`."""

import inspect
from typing import Any

import torch

from trainmark.core.errors import UsageError

_AUDIO_SAMPLES = 16_000
_AUDIO_FRAMES = 100
_CHOICES = 2
_SPECIAL_TOKENS = ("pad_token_id", "eos_token_id", "sep_token_id", "image_token_id", "video_token_id")
_FEATURE_WIDTHS = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "feature_size")
_MEDIA = ("pixel_values", "input_features", "input_values")


def all_configs(config: Any) -> list[Any]:
    inner = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(part for each in inner if each is not None for part in all_configs(each))]


def make_inputs(model: Any, batch_size: int, sequence_length: int) -> dict[str, torch.Tensor]:
    inputs = {name: _input(name, model, batch_size, sequence_length) for name in _names(model)}
    if type(model).__name__.endswith(("ForMultipleChoice", "DoubleHeadsModel")):
        return {name: torch.stack([each] * _CHOICES, dim=1) for name, each in inputs.items()}
    return inputs


def _names(model: Any) -> list[str]:
    accepted, kind = inspect.signature(model.forward).parameters, type(model).__name__
    media = [name for name in _MEDIA if name in accepted][:1]
    names = [model.main_input_name] if model.main_input_name in accepted else media
    names += [
        name
        for name, each in accepted.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    # A model of text or documents that can also take images trains on text. Others, such as CLIP, need both.
    reads_text = model.can_generate() or "bbox" in accepted or hasattr(model.config, "image_token_id")
    if "input_ids" in accepted and not (reads_text and names[:1] == ["input_ids"]):
        names += ["input_ids", *media]
    if "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    if "bool_masked_pos" in accepted and kind.endswith(("ForMaskedImageModeling", "ForPreTraining")):
        names.append("bool_masked_pos")
    if "global_attention_mask" in accepted and kind.endswith(("ForQuestionAnswering", "ForMultipleChoice")):
        names.append("global_attention_mask")
    return list(dict.fromkeys(names or [model.main_input_name]))


def _lookup(config: Any, *names: str, default: Any = None) -> Any:
    values = (getattr(part, name, None) for name in names for part in all_configs(config))
    return next(filter(None, values), default)


def _input(name: str, model: Any, batch_size: int, sequence_length: int) -> torch.Tensor:
    config = model.config
    if name.endswith("input_ids"):
        return _tokens(config, batch_size, sequence_length, decoder=name != "input_ids")
    if name in ("pixel_values", "pixel_values_videos"):
        return torch.randn(batch_size, *_image_shape(config))
    if name == "bool_masked_pos":
        return (torch.arange(_patches(config)) % 2 == 0).repeat(batch_size, 1)
    if name == "global_attention_mask":
        return (torch.arange(sequence_length) == 0).long().repeat(batch_size, 1)
    if name == "attention_mask":
        return torch.ones(batch_size, sequence_length, dtype=torch.long)
    if name == "input_values" and config.model_type == "audio-spectrogram-transformer":
        return torch.randn(batch_size, config.max_length, config.num_mel_bins)
    if name in ("input_values", "inputs") and config.model_type != "perceiver":
        channels = _lookup(config, "audio_channels")
        return torch.randn(batch_size, *([channels] if channels else []), _AUDIO_SAMPLES)
    if name == "inputs":
        return _tokens(config, batch_size, sequence_length, decoder=False)
    if name == "input_features" and config.model_type == "whisper":
        return torch.randn(batch_size, config.num_mel_bins, 2 * config.max_source_positions)
    if name == "input_features" and config.model_type.startswith("clap"):
        return torch.randn(batch_size, 1, _AUDIO_FRAMES, _lookup(config, "num_mel_bins"))
    if name == "input_features" and (width := _lookup(config, *_FEATURE_WIDTHS)):
        return torch.randn(batch_size, _AUDIO_FRAMES, width)
    if name == "past_values" and (channels := _lookup(config, "num_input_channels")):
        return torch.randn(batch_size, config.context_length, channels)
    raise UsageError(
        f"trainmark cannot make up {name} for a {config.model_type} model; "
        "build the model and its inputs in a function, and give model=FILE.py:FUNC"
    )


def _tokens(config: Any, batch_size: int, sequence_length: int, *, decoder: bool) -> torch.Tensor:
    """Return ordinary tokens, and one that ends each sample. Heads find a sample's end by special tokens."""
    text = config.get_text_config(decoder=True) if decoder and config.sub_configs else config
    longest = _lookup(text, "max_position_embeddings", "max_target_positions", default=-1)
    if 0 < longest < sequence_length:
        raise UsageError(f"sequence_length={sequence_length} is more than this model's {longest} positions")
    vocabulary = _lookup(text, *["decoder_vocab_size", "tgt_vocab_size"] * decoder, "vocab_size", default=256)
    special = [getattr(part, name, None) for part in all_configs(config) for name in _SPECIAL_TOKENS]
    ordinary = torch.ones(vocabulary, device="cpu")
    ordinary[[token for token in special if isinstance(token, int) and 0 <= token < vocabulary]] = 0
    allowed = ordinary.nonzero()[:, 0]
    tokens = allowed[torch.randint(len(allowed), (batch_size, sequence_length), device="cpu")]
    if isinstance(end := getattr(config, "eos_token_id", None), int) and 0 <= end < vocabulary:
        tokens[:, -1] = end
    return tokens


def _image_shape(config: Any) -> tuple[int, ...]:
    side = _lookup(config, "image_size", "crop_size", default=224)
    frames = _lookup(config, "num_frames", "frames_per_clip")
    return (
        *([frames] if frames else []),
        _lookup(config, "num_channels", default=3),
        *((side, side) if isinstance(side, int) else side),
    )


def _patches(config: Any) -> int:
    *frames, _, height, width = _image_shape(config)
    side = _lookup(config, "patch_size")
    tubes = frames[0] // _lookup(config, "tubelet_size", default=1) if frames else 1
    return int(tubes * (height // side) * (width // side))
