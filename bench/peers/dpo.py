"""TRL's side of the DPO workload. The reference's pass counts, whether it is made in each step or beforehand."""

import time
from functools import partial

from peer import SETTINGS
from trl import DPOConfig, DPOTrainer
from trl_steps import Turns, load_model, train

turns = Turns()


class TimedTrainer(DPOTrainer):
    def compute_ref_log_probs(self, *arguments):
        began = time.perf_counter()
        values = super().compute_ref_log_probs(*arguments)
        turns.shared_seconds += (time.perf_counter() - began) * SETTINGS["batchSize"] / len(self.train_dataset)
        return values


precomputes = SETTINGS.get("precomputed", False)
trainer = partial(TimedTrainer, ref_model=None if precomputes else load_model())
train(trainer, DPOConfig, turns, precompute_ref_log_probs=precomputes, max_length=None)
