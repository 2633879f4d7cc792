"""The same training with a slow data set, as users write it for each framework."""

import gc
import json
import os
import sys
import time

gc.set_threshold(100_000)  # or importing torch is much slower

import torch

from trainmark.training import gloo_threads

STEPS, SAMPLE_S, COMPUTE_S = 6, 0.2, 0.05


class Samples(torch.utils.data.Dataset):
    slept_s = 0.0

    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        start = time.perf_counter()
        time.sleep(self.seconds)
        Samples.slept_s += (time.perf_counter() - start) * bool(self.seconds)
        return {"features": torch.ones(4), "labels": torch.ones(1)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, features, labels):
        time.sleep(COMPUTE_S)
        return {"loss": (self.layer(features) - labels).square().mean()}


def with_trainer(training, validation):
    import transformers

    options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "num_train_epochs": 1}
    options |= {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    transformers.Trainer(Model(), arguments, train_dataset=training, eval_dataset=validation).train()


def with_accelerate(training, validation):
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Model()
    loaders = map(torch.utils.data.DataLoader, (training, validation))
    model, optimizer, batches, held_out = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), *loaders
    )
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    for batch in held_out:
        with torch.no_grad():
            accelerator.gather_for_metrics(model(**batch)["loss"][None])
    accelerator.save_state("out")


def with_lightning(training, validation):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, enable_progress_bar=False, **options)
    trainer.fit(Module(), *map(torch.utils.data.DataLoader, (training, validation)))


ranks = int(sys.argv[2])
globals()[f"with_{sys.argv[1]}"](Samples(2 * STEPS * ranks, SAMPLE_S), Samples(2 * ranks, 0))
os.write(
    1, (json.dumps({"rank": int(os.environ.get("LOCAL_RANK", 0)), "data": Samples.slept_s}) + "\n").encode()
)
gloo_threads.wait_until_idle()
gc.freeze()  # spares the exit a second
