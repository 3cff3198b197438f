"""Checks a run of the real program against the unsplit model in transformers and PEFT."""

import json

import peft
import torch
import transformers

from samples import SEQ_LEN, ragged_samples
from tiny_models import RECIPES, load_model, save_model
from training import Training, assert_same_training, evaluate, train, weights_of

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
        data = workspace.write_jsonl("train.jsonl", samples or self.samples(model))
        files = {"model.source": self.folder(model), "data.train": data.name}
        return files | DEFAULTS | (settings or {})

    def load(self, model, export=None):
        """The model as it starts, or as a run exported it: whole, or as an adapter."""
        if export and (export / "adapter_config.json").exists():
            base = load_model(self.folder(model))
            return peft.PeftModel.from_pretrained(base, export, is_trainable=True)
        return load_model(export or self.folder(model))

    def weights(self, model, export=None):
        return weights_of(self.load(model, export))

    def training(self, model, run):
        return Training(run.steps, self.weights(model, run.model))

    def check(self, workspace, model, settings=None, *, ranks=None, samples=None, env=None):
        """Trains with the program, asserts that it did what transformers does, returns the run."""
        samples = samples or self.samples(model)
        settings = self.settings(workspace, model, settings, samples)
        run = workspace.train(settings, ranks=ranks, env=env)
        assert_same_training(
            self.training(model, run), *self._reference(workspace, model, settings, samples)
        )
        return run

    def _reference(self, workspace, model, settings, samples):
        """The expected training and its starting weights, whatever the layout."""
        relevant = under(
            ("model.lora", "moe.", "optimizer.", "train.steps", "train.batch_size"), settings
        )
        key = json.dumps([model, relevant, samples], sort_keys=True)
        if key not in self._references:
            adapter = None
            if under("model.lora", settings):
                # An adapter starts from the program's own random numbers.
                still = under(("model.", "data."), settings) | {"train.steps": 1, "optimizer.lr": 0}
                adapter = workspace.train(still, name="start").model
            unsplit = self.load(model, adapter)
            start = weights_of(unsplit)
            # Adam magnifies rounding, so that in fp32 the oracle's own would fill the tolerance.
            exact = settings.get("optimizer.name") == "adamw"
            expected = train(unsplit.double() if exact else unsplit, samples, settings)
            expected.weights = weights_of(unsplit.float())
            self._references[key] = expected, start
        return self._references[key]
