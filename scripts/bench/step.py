"""PyTorch's side of step.js: transformers with SDPA and fused AdamW, under FSDP2 and Gloo on several ranks."""

import json
import time

import torch
import torch.distributed as dist
from peer import SETTINGS, model_and_optimizer, run


def train(rank):
    model, optimizer = model_and_optimizer()
    with open(SETTINGS["data"]) as lines:
        rows = torch.tensor([json.loads(line)["input_ids"] for line in lines])
    steps = []
    for batch in rows.split(SETTINGS["batchSize"]):
        began = time.perf_counter()
        own = batch[rank :: SETTINGS["ranks"]]
        loss = model(own, labels=own, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / SETTINGS["ranks"]
        if dist.is_initialized():
            dist.all_reduce(mean)
        steps.append({"loss": mean.item(), "seconds": time.perf_counter() - began})
    return steps


if __name__ == "__main__":
    run(train)
