"""Trains every tiny model on two ranks, and checks that transformers and PEFT compute our logits from what is saved."""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config
from transformers.utils import logging

ROOT = Path(__file__).resolve().parents[2]
MODELS, QUANTIZED = (ROOT / "__test__/fixtures" / name for name in ("models", "quantized"))
TOLERANCE = 1e-4
LOADING = dict(dtype=torch.float32, experts_implementation="eager")


def is_nested(folder):
    return "text_config" in json.loads((folder / "config.json").read_text())


def load_model(folder):
    loader = AutoModelForImageTextToText if is_nested(folder) else AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, output_loading_info=True, **LOADING)
    assert not report["missing_keys"], f"{folder} lacks {report['missing_keys']}"
    return model


def load_adapter(folder, base):
    if is_nested(base):
        return PeftModel.from_pretrained(load_model(base), folder)
    if base.name == "mxfp4":
        widened = AutoModelForCausalLM.from_pretrained(base, quantization_config=Mxfp4Config(dequantize=True), **LOADING)
        return PeftModel.from_pretrained(widened, folder)
    return AutoPeftModelForCausalLM.from_pretrained(folder, **LOADING)


def models_in(out, base):
    if (out / "model").exists():
        return [load_model(out / "model")]
    loads = json.loads((base / "expected.json").read_text()).get("loadsInTransformers", True)
    return [*([load_adapter(out / "adapter", base)] if loads else []), load_model(out / "merged")]


def worst_error(base, out, tokens, logits):
    expected = torch.tensor(logits)
    found = [model.eval()(torch.tensor([tokens])).logits.flatten() for model in models_in(Path(out), Path(base))]
    return ((torch.stack(found) - expected).abs().max() / expected.abs().max()).item()


logging.disable_progress_bar()
torch.set_num_threads(1)
warnings.filterwarnings("error", "Unexpected keyword arguments")
failed = False
bases = sorted(path for folder in (MODELS, QUANTIZED) for path in folder.iterdir() if path.is_dir())
chosen = [path for path in bases if path.name in sys.argv or not sys.argv[1:]]
with tempfile.TemporaryDirectory() as scratch:
    lines = subprocess.check_output(["node", ROOT / "__test__/scripts/make-exports.js", scratch, *chosen], text=True)
    for result in map(json.loads, lines.splitlines()):
        worst = worst_error(**result)
        failed |= not worst <= TOLERANCE
        print(f"{Path(result['out']).name}: {worst:.1e} of the largest logit", "" if worst <= TOLERANCE else "FAILED")
sys.exit(failed)
