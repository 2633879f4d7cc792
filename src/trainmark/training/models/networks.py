"""The built-in real models. Each takes samples and their labels, and returns the loss."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from trainmark.core.errors import UsageError
from trainmark.core.settings import Cnn, Mlp, Settings, Transformer

_MLP_CLASSES = 10


def build(settings: Settings, batch_size: int) -> tuple[nn.Module, tuple[Any, ...]]:
    if settings.model == "mlp":
        labels = torch.randint(_MLP_CLASSES, (batch_size,))
        return Classifier(_perceptron(settings.mlp)), (torch.randn(batch_size, settings.mlp.width), labels)
    if settings.model == "cnn":
        side = settings.cnn.image_size
        if batch_size == 1 and side <= 2 ** (1 + len(settings.cnn.blocks)) and not settings.has_fixed_step:
            raise UsageError(
                f"cnn.image_size={side} shrinks to one pixel, which batch norm cannot train on with "
                "one sample on a rank; raise it or batch_size"
            )
        labels = torch.randint(settings.cnn.classes, (batch_size,))
        return Classifier(_residual_network(settings.cnn)), (torch.randn(batch_size, 3, side, side), labels)
    tokens = torch.randint(settings.transformer.vocab_size, (batch_size, settings.sequence_length + 1))
    return Decoder(settings.transformer), (tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


class Classifier(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, samples: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.layers(samples), labels)


def _perceptron(sizes: Mlp) -> list[nn.Module]:
    hidden = [nn.Sequential(nn.Linear(sizes.width, sizes.width), nn.ReLU()) for _ in range(sizes.layers)]
    return [*hidden, nn.Linear(sizes.width, _MLP_CLASSES)]


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = _convolution(inputs, width, 1)
        self.mix = _convolution(width, width, 3, stride)
        self.widen = _convolution(width, 4 * width, 1)
        reshapes = stride > 1 or inputs != 4 * width
        self.shortcut = _convolution(inputs, 4 * width, 1, stride) if reshapes else nn.Identity()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        inner = self.mix(self.narrow(images).relu_()).relu_()
        return torch.relu_(self.widen(inner) + self.shortcut(images))


def _residual_network(sizes: Cnn) -> list[nn.Module]:
    """Return the layers of a residual network, which at the default sizes is ResNet-50."""
    layers: list[nn.Module] = [_convolution(3, sizes.width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)]
    channels = sizes.width
    for stage, blocks in enumerate(sizes.blocks):
        width = sizes.width * 2**stage
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, stride=2 if stage and not block else 1))
            channels = 4 * width
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, sizes.classes)]


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return torch.add(states, self.feed(states))


class Decoder(nn.Module):
    """At the default sizes this is GPT-2 without dropout. The token embedding is also the output layer."""

    def __init__(self, sizes: Transformer) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(sizes.vocab_size, sizes.width))
        self.positions = nn.Parameter(0.02 * torch.randn(sizes.context, sizes.width))
        self.blocks = nn.Sequential(*(DecoderBlock(sizes.width, sizes.heads) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        states = functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        logits = functional.linear(self.norm(self.blocks(states)), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
