"""What TRL's sides of the workloads share. Each takes a step for each line of its input, as step.py does."""

import json
import sys
import tempfile
import time

import torch
from datasets import Dataset
from peer import SETTINGS
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

IN_BF16 = SETTINGS["precision"] == "bf16"
torch.set_num_threads(SETTINGS["threads"])


class Turns(TrainerCallback):
    """`shared_seconds` is each step's share of work that was done for all of them beforehand."""

    shared_seconds = 0

    def on_step_begin(self, *_, **__):
        if not sys.stdin.readline():
            sys.exit()
        self.began = time.perf_counter()

    def on_log(self, *_, logs, **__):
        seconds = time.perf_counter() - self.began + self.shared_seconds
        step = {"loss": float(logs["loss"]), "seconds": seconds, "length": logs.get("completions/mean_length")}
        print("step", json.dumps(step), flush=True)


def load_model():
    """With the workload's adapter, if it has one. Weights that are trained stay f32."""
    adapter = SETTINGS.get("adapter")
    dtype = torch.bfloat16 if IN_BF16 and adapter else torch.float32
    base = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype=dtype)
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else base
    if SETTINGS.get("compiled"):
        for layer in base.model.layers:
            layer.compile(dynamic=True)
    return model


def train(make_trainer, make_config, turns=None, **options):
    with open(SETTINGS["data"]) as lines:
        rows = Dataset.from_list([json.loads(line) for line in lines])
    model, tokenizer = load_model(), AutoTokenizer.from_pretrained(SETTINGS["model"])
    with tempfile.TemporaryDirectory() as folder:
        shared = dict(
            use_cpu=True,
            bf16=IN_BF16,
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=SETTINGS["microBatchSize"],
            gradient_accumulation_steps=SETTINGS["batchSize"] // SETTINGS["microBatchSize"],
            learning_rate=SETTINGS["lr"],
            lr_scheduler_type="constant",
            max_steps=1000,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        config = make_config(folder, **(shared | options))
        callbacks = [turns or Turns()]
        make_trainer(model, args=config, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks).train()
