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
TEXT = LAYERS | {"vocab_size": 12}
IMAGE = LAYERS | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 12}
SOUND = LAYERS | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
HEADS = {
    "BertForMaskedLM": TEXT,
    "BertForMultipleChoice": TEXT,
    "BertForPreTraining": TEXT,
    "BertForTokenClassification": TEXT,
    "LongformerForMultipleChoice": TEXT | {"attention_window": 4},
    "LongformerForQuestionAnswering": TEXT | {"attention_window": 4},
    "GPT2DoubleHeadsModel": TEXT,
    "LlamaForSequenceClassification": TEXT,
    "MixtralForCausalLM": TEXT | {"num_key_value_heads": 2},
    "BartForSequenceClassification": SEQ2SEQ,
    "T5ForQuestionAnswering": {"d_model": 16, "d_ff": 8, "num_layers": 1, "vocab_size": 12},
    "T5ForSequenceClassification": {"d_model": 16, "d_ff": 8, "num_layers": 1, "vocab_size": 12},
    "ViTForMaskedImageModeling": IMAGE | {"encoder_stride": 8},
    "YolosForObjectDetection": IMAGE | {"image_size": [16, 32]},
    "TimesformerForVideoClassification": IMAGE | {"num_frames": 2},
    "VideoMAEForPreTraining": IMAGE
    | {"num_frames": 4, "decoder_hidden_size": 12, "decoder_num_hidden_layers": 1},
    "SiglipModel": {"text_config": TEXT, "vision_config": IMAGE},
    "ViltForQuestionAnswering": TEXT | IMAGE,
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": IMAGE | {"model_type": "clip_vision_model"},
    },
    "Wav2Vec2ForCTC": SOUND,
    "WhisperForConditionalGeneration": SEQ2SEQ | {"max_source_positions": 8, "pad_token_id": 1},
    "Speech2TextForConditionalGeneration": SEQ2SEQ | {"conv_channels": 8},
    "ASTForAudioClassification": LAYERS | {"max_length": 32, "num_mel_bins": 32},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the library's own, as it imports and builds the models
@pytest.mark.parametrize("head", HEADS)
def test_each_task_head_gets_inputs_that_it_accepts(head):
    model_type = getattr(transformers, head).config_class.model_type
    config = {"model_type": model_type, "architectures": [head]} | HEADS[head]
    Path("config.json").write_text(json.dumps(config))
    module, inputs = hf.build(hf.fetch_config("."), batch_size=3, sequence_length=8)
    (loss := to_loss(module.train()(*inputs))).backward()
    assert type(module.model).__name__ == head and loss.isfinite()
    assert {len(each) for each in inputs[0].values()} == {3}
    assert sum(weight.grad is not None and bool(weight.grad.any()) for weight in module.parameters()) > 10


@pytest.mark.ranks
def test_inputs_that_a_model_rejects_are_refused_at_once_and_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    # RoBERTa numbers its positions from 2, so this is too long for it.
    Path("config.json").write_text(json.dumps({"model_type": "roberta", "max_position_embeddings": 8} | TEXT))
    with pytest.raises(trainmark.UsageError, match="try another sequence_length"):
        trainmark.run("memory", model="hf:~", device="cpu", ranks=1, sequence_length=8)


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
        accelerator="h100",
    )
    model = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained("gpt2"))
    # The vocabulary has an odd number of rows, to which FSDP adds one.
    assert result.metric("gradient_bytes").value == 4 * (model.num_parameters() + 16)
    assert result.check("gradients_correct").verdict == "pass"
    assert result.metric("tokens_per_second").value > 0 and result.metric("mfu").caveat == "CPUs against h100"
    assert result.system.versions["transformers"] == transformers.__version__


def test_a_folder_without_a_config_is_refused():
    Path("empty").mkdir()
    with pytest.raises(trainmark.UsageError, match=r"cannot read the config of hf:.*empty"):
        hf.fetch_config("./empty")
    with pytest.raises(trainmark.UsageError, match="there is no folder"):
        hf.fetch_config("./absent")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(trainmark.UsageError, match=r"pip install 'trainmark\[hf\]'"):
        hf.fetch_config("anything")
