import json
import sys
from pathlib import Path

import pytest
import torch

import trainmark
from trainmark.training.models import hf
from trainmark.training.models.build import to_loss

transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "dtype": "bfloat16",
    },
    "bert": {"architectures": ["BertForQuestionAnswering"], **LAYERS},
    "roberta": LAYERS,
    "t5": {"architectures": ["T5ForConditionalGeneration"], "d_model": 16, "d_ff": 32, "num_layers": 1},
    "vit": {"architectures": ["ViTForImageClassification"], "image_size": 32, **LAYERS},
    "clip": {
        "architectures": ["CLIPModel"],
        "text_config": LAYERS,
        "vision_config": LAYERS | {"image_size": 32},
    },
}


def folder_with(kind):
    Path(kind).mkdir()
    Path(kind, "config.json").write_text(json.dumps({"model_type": kind} | CONFIGS[kind]))
    return kind


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_family_gets_inputs_and_a_gradient(kind):
    module, inputs = hf.build(hf.fetch_config(folder_with(kind)), batch_size=2, sequence_length=8)
    to_loss(module(*inputs)).backward()
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    assert sum(weight.grad is not None and bool(weight.grad.any()) for weight in module.parameters()) > 10


@pytest.mark.ranks
def test_a_model_with_tied_weights_trains_under_fsdp():
    result = trainmark.run(
        "gradient-sync",
        model=f"hf:{folder_with('gpt2')}",
        strategy="fsdp",
        device="cpu",
        ranks=2,
        batch_size=2,
        sequence_length=8,
        steps=2,
    )
    model = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained("gpt2"))
    assert result.metric("gradient_bytes").value == 4 * model.num_parameters()
    assert result.check("gradients_correct").verdict == "pass"
    assert result.system.versions["transformers"] == transformers.__version__


def test_a_folder_without_a_config_is_refused():
    Path("empty").mkdir()
    with pytest.raises(trainmark.UsageError, match=r"cannot read the config of hf:.*empty"):
        hf.fetch_config("./empty")
    with pytest.raises(trainmark.UsageError, match="there is no folder"):
        hf.fetch_config("./absent")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(trainmark.UsageError, match=r"pip install '\.\[hf\]'"):
        hf.fetch_config("anything")
