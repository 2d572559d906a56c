"""This module reads a Hugging Face model's config, and finds the task that it trains on."""

import importlib
import importlib.util
import os
from typing import Any

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.failures import explained
from balancedp.cli.profile.request import MODEL_FORMS

# Each task has its class, and the table of its architectures. An earlier task wins a tie.
TASKS = {
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "masked": ("AutoModelForMaskedLM", "MASKED_LM"),
    "causal": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "images": ("AutoModelForImageClassification", "IMAGE_CLASSIFICATION"),
    "texts": ("AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION"),
}
_OWN_BUILDER = "To profile it, build it in a function and give file.py:callable."


def library(name: str, needed_for: str) -> Any:
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        wanted = "'balancedp[transformers]'" if package == "transformers" else package
        raise CommandError(f"{needed_for} needs {package}. Install it: pip install {wanted}")
    with explained(f"importing {package}"):
        return importlib.import_module(name)


def transformers_for(model: str, part: str = "") -> Any:
    needed_for = f"MODEL is {model!r}. {MODEL_FORMS} A Hugging Face model"
    return library(f"transformers.{part}".rstrip("."), needed_for)


def read_config(model: str) -> Any:
    """Only config.json is read or downloaded, and none of the model's own code runs."""
    transformers, source = transformers_for(model), os.path.expanduser(model)
    with explained(f"reading the config of {model!r}"):
        try:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(source)
        except OSError as error:
            if os.path.isdir(source):
                raise
            why = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
            raise CommandError(
                f"MODEL is {model!r}, and Hugging Face gave no config for it ({why}). "
                f"{MODEL_FORMS} A private or gated model needs `hf auth login`."
            ) from None
        kind = fields.get("model_type")
        if kind not in transformers.CONFIG_MAPPING:
            why = (
                "needs code of its own, which this command never runs"
                if "auto_map" in fields
                else f"transformers {transformers.__version__} does not have"
            )
            raise CommandError(
                f"{model!r} has the model_type {kind!r}, which {why}. {_OWN_BUILDER}"
            )
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def task_of(model: str, config: Any) -> str:
    """A model that was saved without a head gets the first that its type has."""
    tables = transformers_for(model, "models.auto.modeling_auto")
    named, classes = config.architectures or [], {}
    for task, (_, table) in TASKS.items():
        found = getattr(tables, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type, ())
        # The causal class of an encoder and decoder is only the decoder.
        if found and not (task == "causal" and config.is_encoder_decoder):
            classes[task] = {found} if isinstance(found, str) else set(found)
    tasks = [task for task, names in classes.items() if names.intersection(named)]
    if not tasks and all(str(name).endswith(("Model", "PreTraining")) for name in named):
        tasks = list(classes)
    if not tasks:
        raise CommandError(
            f"{model!r} is a {(named or [config.model_type])[0]}, and a batch can be made only for "
            "a causal, masked or seq2seq language model, or a classifier of images or texts. "
            f"{_OWN_BUILDER}"
        )
    return tasks[0]
