"""TRL's side of the GRPO workload. A step samples all its answers at once, and trains on them in microbatches."""

import random
from functools import partial

from peer import SETTINGS
from trl import GRPOConfig, GRPOTrainer
from trl_steps import train


def characters(completions, **_):
    return [len(turns[0]["content"]) + random.random() for turns in completions]


train(
    partial(GRPOTrainer, reward_funcs=characters),
    GRPOConfig,
    per_device_train_batch_size=SETTINGS["microBatchSize"] * SETTINGS["samples"],
    num_generations=SETTINGS["samples"],
    max_completion_length=SETTINGS["maxNewTokens"],
    shuffle_dataset=False,
    use_transformers_continuous_batching=SETTINGS.get("continuous", False),
    # Small pages let samples share their prompt, and the default cache would take half of the memory.
    transformers_continuous_batching_config=dict(page_size=16, num_blocks=256, max_batch_tokens=256),
)
