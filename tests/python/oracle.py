"""Checks a run of the real program against the unsplit model in transformers and PEFT."""

import json

import peft
import torch
import transformers

from samples import SEQ_LEN, preference_pairs, ragged_samples
from tiny_models import RECIPES, load_model, save_model
from training import (
    MUON_TOLERANCE,
    TOLERANCE,
    Training,
    assert_same_training,
    evaluate,
    train,
    weights_of,
)

# Adam and clipping would both hide a gradient of the wrong scale.
DEFAULTS = {
    "data.seq_len": SEQ_LEN,
    "data.shuffle": False,
    "data.tokenizer": "bytes",
    "train.steps": 3,
    "train.batch_size": 8,
    "optimizer.name": "sgd",
    "optimizer.lr": 0.05,
    "optimizer.clip_norm": 0,
    "checkpoint.every": 0,
}


def under(prefixes, settings):
    return {key: value for key, value in settings.items() if key.startswith(prefixes)}


def round_to_nf4(model):
    """The blocks' linears that transformers gives to bitsandbytes, and the experts."""
    from bitsandbytes import functional

    linears = [
        module.weight
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not name.endswith(("lm_head", ".wo"))
    ]
    experts = [each for name, each in model.named_parameters() if name.endswith("_proj")]
    for weight in linears + experts:
        codes, state = functional.quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
        nibbles = torch.stack([codes.flatten() >> 4, codes.flatten() & 15], 1).flatten().long()
        values = state.code[nibbles][: weight.numel()]
        values = values * state.absmax.repeat_interleave(64)[: weight.numel()]
        weight.data = values.view_as(weight)
    return model


def tie_saved_modules(adapted):
    """PEFT loads a copy of a tied table for each module, where the program trains one."""
    copies = {}
    for module in adapted.modules():
        if hasattr(module, "original_module") and hasattr(module.original_module, "weight"):
            own = module.modules_to_save["default"]
            own.weight = copies.setdefault(id(module.original_module.weight), own.weight)
    return adapted


def is_dpo(settings):
    return (settings or {}).get("train.objective") == "dpo"


class Oracle:
    """Models are named as in tiny_models.RECIPES. Folders and reference trainings are made once."""

    assert_same_training = staticmethod(assert_same_training)
    evaluate = staticmethod(evaluate)

    def __init__(self, folder):
        self._folder = folder
        self._references = {}
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    def folder(self, model):
        folder = self._folder / model
        if not folder.exists():
            save_model(model, folder)
        return folder

    def samples(self, model, **options):
        return ragged_samples(RECIPES[model].config["model_type"] == "t5", **options)

    def blocks(self, model):
        config = transformers.AutoConfig.from_pretrained(self.folder(model))
        return config.num_hidden_layers + getattr(config, "num_decoder_layers", 0)

    def settings(self, workspace, model, settings=None, samples=None):
        """A whole topology that trains `model` on `samples`."""
        samples = samples or (preference_pairs() if is_dpo(settings) else self.samples(model))
        data = workspace.write_jsonl("train.jsonl", samples)
        files = {"model.source": self.folder(model), "data.train": data.name}
        return files | DEFAULTS | (settings or {})

    def load(self, model, export=None):
        """The model as it starts, or as a run exported it: whole, or as an adapter."""
        if export and (export / "adapter_config.json").exists():
            base = load_model(self.folder(model))
            record = export / "actorpp_export.json"
            if record.exists() and json.loads(record.read_text())["inputs"].get("nf4"):
                round_to_nf4(base)
            adapted = peft.PeftModel.from_pretrained(base, export, is_trainable=True)
            return tie_saved_modules(adapted)
        return load_model(export or self.folder(model))

    def weights(self, model, export=None):
        return weights_of(self.load(model, export))

    def training(self, model, run):
        return Training(run.steps, self.weights(model, run.model))

    def check(self, workspace, model, settings=None, *, ranks=None, samples=None, env=None):
        """Trains with the program, asserts that it did what transformers does, returns the run."""
        samples = samples or (preference_pairs() if is_dpo(settings) else self.samples(model))
        settings = self.settings(workspace, model, settings, samples)
        run = workspace.train(settings, ranks=ranks, env=env)
        if settings.get("data.pack"):
            samples = self.packs(workspace, run, samples)
        assert_same_training(
            self.training(model, run),
            *self._reference(workspace, model, settings, samples),
            MUON_TOLERANCE if settings["optimizer.name"] == "muon" else TOLERANCE,
        )
        return run

    def packs(self, workspace, run, samples):
        """The samples as the run has packed them. Each must be in one pack."""
        alone = ["--set", "data.pack=false"]
        shown = [
            workspace.actorpp("data", run.topology, "--json", "--samples", len(samples), *more)
            for more in ([], alone)
        ]
        packs, records = (each.json()["first_samples"] for each in shown)
        width = len(records[0])
        places = [
            [records.index(pack[at : at + width]) for at in range(0, len(pack), width)]
            for pack in packs
        ]
        assert sorted(place for pack in places for place in pack) == [*range(len(samples))]
        return [[samples[place] for place in pack] for pack in places]

    def _reference(self, workspace, model, settings, samples):
        """The expected training and its starting weights, whatever the layout."""
        tables = ("model.lora", "model.quantize", "moe.", "optimizer.", "dpo.")
        relevant = under((*tables, "train.steps", "train.batch_size"), settings)
        key = json.dumps([model, relevant, samples], sort_keys=True, default=str)
        if key not in self._references:
            adapter = None
            if under("model.lora", settings):
                # An adapter starts from the program's own random numbers.
                still = under(("model.", "data.", "train.objective"), settings)
                still |= {"train.steps": 1, "optimizer.lr": 0}
                adapter = workspace.train(still, name="start").model
            unsplit = self.load(model, adapter)
            start = weights_of(unsplit)
            # Adam magnifies rounding, so that in fp32 the oracle's own would fill the tolerance.
            exact = settings.get("optimizer.name") == "adamw"
            reference = self.load(model) if is_dpo(settings) else None
            if reference and settings.get("model.quantize") == "nf4":
                round_to_nf4(reference)
            if reference and exact:
                reference.double()
            expected = train(unsplit.double() if exact else unsplit, samples, settings, reference)
            expected.weights = weights_of(unsplit.float())
            self._references[key] = expected, start
        return self._references[key]
