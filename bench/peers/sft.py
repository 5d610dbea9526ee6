"""TRL's side of the LoRA workload: SFTTrainer with PEFT."""

from peer import SETTINGS
from trl import SFTConfig, SFTTrainer
from trl_steps import train

# This packs each microbatch. `packing` would do the same after sorting the rows, and so change the steps.
train(SFTTrainer, SFTConfig, padding_free=SETTINGS.get("packed", False), max_length=None)
