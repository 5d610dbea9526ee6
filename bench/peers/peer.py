"""What PyTorch's sides of the benchmarks share. Their settings are the JSON in the first argument."""

import json
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

SETTINGS = json.loads(sys.argv[1])


def model_and_optimizer(prepare=lambda model: model, **options):
    dtype = torch.bfloat16 if SETTINGS.get("bf16State") else torch.float32
    model = AutoModelForCausalLM.from_pretrained(SETTINGS["model"], dtype=dtype, **options)
    layers, model = model.model.layers, prepare(model).train()
    if dist.is_initialized():
        mesh = dist.device_mesh.init_device_mesh("cpu", (SETTINGS["ranks"],))
        in_bf16 = SETTINGS.get("precision") == "bf16"
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if in_bf16 else MixedPrecisionPolicy()
        for unit in [*layers, model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr=SETTINGS.get("lr", 1e-4), weight_decay=0, fused=True)


def as_rank(rank, body, store):
    torch.set_num_threads(SETTINGS["threads"])
    if store:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=SETTINGS["ranks"])
    result = body(rank)
    if rank == 0:
        print(json.dumps(result))
    if store:
        dist.destroy_process_group()


def run(body):
    """Calls `body` on every rank, and prints the first one's result."""
    if SETTINGS["ranks"] == 1:
        return as_rank(0, body, None)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (body, f"{folder}/store"), SETTINGS["ranks"])
