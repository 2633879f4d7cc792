"""Hugging Face architectures, built from their config with random weights."""

import pickle
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmark.parallel.hf_shape import read_config
from trainmark.training.models.hf_inputs import all_configs, make_inputs
from trainmark.training.torchapi import tensors_in


def fetch_config(name: str) -> bytes:
    """Read a config, make it fit for a benchmark, and pack it for the ranks."""
    config = read_config(name)
    for part in all_configs(config):
        for key in list(vars(part)):
            # Ranks that skipped different layers would wait in different collectives.
            if key.endswith("layerdrop"):
                setattr(part, key, 0.0)
        part.use_cache = False
        part.dtype = torch.float32
    text = config.get_text_config()
    if "ForSequenceClassification" in str(config.architectures) and getattr(text, "pad_token_id", 0) is None:
        text.pad_token_id = 0  # a decoder's head refuses batches without one, and fine-tuning scripts set it
    return pickle.dumps(config)


def build(packed_config: bytes, batch_size: int, sequence_length: int) -> tuple[nn.Module, tuple[Any, ...]]:
    import transformers

    config = pickle.loads(packed_config)  # from fetch_config
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    model = next(filter(None, named), transformers.AutoModel.from_config)(config)
    return WithLoss(model), (make_inputs(model, batch_size, sequence_length),)


class WithLoss(nn.Module):
    """Returns the cross-entropy of the model's logits, or the model's outputs if it has no logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor | list[torch.Tensor]:
        output = self.model(**inputs)
        logits = getattr(output, "logits", None)
        if not isinstance(logits, torch.Tensor) or logits.ndim < 2 or logits.shape[-1] == 1:
            return tensors_in(output)
        logits = logits.flatten(0, -2)
        labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
        return functional.cross_entropy(logits, labels)
