"""Trains a reward model of every tiny model, and checks that transformers and PEFT give our scores from what is saved."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoModelForSequenceClassification
from transformers.utils import logging

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "__test__/fixtures/models"
# Many families pad with 0 or 1 unless their config says otherwise.
SEQUENCES = [[3, 17, 1, 9, 22, 0], [7, 1, 20, 4, 1], [5, 2, 23]]
TOLERANCE = 1e-4
LOADING = dict(dtype=torch.float32, experts_implementation="eager", attn_implementation="eager")
TRAIN_AND_SCORE = """
import { writeFileSync } from 'node:fs';
import { basename } from 'node:path';
import { exportCheckpoint, loadAdapter, loadDecoder, Trainer } from './dist/index.js';
import { scoreHere } from './dist/models/sharded/score-sequences.js';
const [scratch, json, ...models] = process.argv.slice(1);
const [sequences, data, scores] = [JSON.parse(json), `${scratch}/pairs.jsonl`, {}];
writeFileSync(data, JSON.stringify({ chosen_ids: sequences[0], rejected_ids: sequences[1] }));
for (const model of models) {
  for (const [name, loraRank] of [['full'], ['lora', 2]]) {
    const out = `${scratch}/${basename(model)}/${name}`;
    const options = { model, data, out, objective: 'reward', loraRank, steps: 2, lr: 0.02, precision: 'f32' };
    await new Trainer(options, { onWarning() {} }).run({ inProcess: true });
    const decoder = await loadDecoder(loraRank ? model : `${out}/model`);
    if (loraRank) loadAdapter(decoder, `${out}/adapter`);
    if (loraRank) await exportCheckpoint(out, { merge: true, exportDtype: 'f32', out: `${out}/merged` });
    scores[out] = scoreHere(decoder.initialize(), sequences.map((ids) => Int32Array.from(ids)));
    decoder.dispose();
  }
}
console.log(JSON.stringify(scores));
"""


def load(folder):
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True, **LOADING)
    assert not report["missing_keys"], f"{folder} lacks {report['missing_keys']}"
    # Transformers loads a Mistral with layer types as another family.
    if model.config.model_type == json.loads((folder / "config.json").read_text())["model_type"]:
        assert model.config.architectures == [type(model).__name__], f"{folder} names {model.config.architectures}"
    return model


def error_of(model, expected):
    found = torch.tensor([model.eval()(torch.tensor([ids])).logits.item() for ids in SEQUENCES])
    return ((found - torch.tensor(expected)).abs().max() / torch.tensor(expected).abs().max()).item()


def errors_of(base, runs, scores):
    full, lora = scores[str(runs / "full")], scores[str(runs / "lora")]
    errors = [error_of(load(runs / "full/model"), full), error_of(load(runs / "lora/merged"), lora)]
    if json.loads((base / "expected.json").read_text()).get("loadsInTransformers", True):
        classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, **LOADING)
        errors.append(error_of(PeftModel.from_pretrained(classifier, runs / "lora/adapter"), lora))
    return errors


logging.disable_progress_bar()
logging.set_verbosity_error()
bases = sorted(path for path in MODELS.iterdir() if path.is_dir() and (path.name in sys.argv or not sys.argv[1:]))
failed = False
with tempfile.TemporaryDirectory() as scratch:
    command = ["node", "--input-type=module", "-e", TRAIN_AND_SCORE, scratch, json.dumps(SEQUENCES), *bases]
    scores = json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    for base in bases:
        if type(AutoConfig.from_pretrained(base)) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            print(f"{base.name}: transformers has no class for it")
            continue
        worst = max(errors_of(base, Path(scratch, base.name), scores))
        failed |= not worst <= TOLERANCE
        print(f"{base.name}: {worst:.1e} of the largest score", "" if worst <= TOLERANCE else "FAILED")
sys.exit(failed)
