"""The values of `--task`, and which of them transformers offers for an architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import PretrainedConfig
from transformers.models.auto import modeling_auto as auto

from shardcheck.errors import BadInput, closest


@dataclass(frozen=True)
class ModelTask:
    """A training objective, with the `AutoModelFor...` class that builds its models."""

    name: str
    auto_class_name: str
    classes: Mapping[str, Any]
    """The name of the model class, or several, by model type."""

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, self.auto_class_name)

    def class_names(self, config: PretrainedConfig) -> tuple[str, ...]:
        """The classes that do this task for `config`, in its remote code or in transformers."""
        if remote := (getattr(config, "auto_map", None) or {}).get(self.auto_class_name):
            return (remote.rpartition(".")[2],)
        names = self.classes.get(config.model_type, ())
        return (names,) if isinstance(names, str) else tuple(names)


# In order of preference: BERT also has a causal head and BART a masked one, which few people mean.
_TASKS = (
    ModelTask(
        "seq2seq", "AutoModelForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    ),
    ModelTask("masked-lm", "AutoModelForMaskedLM", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    ModelTask("causal-lm", "AutoModelForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ModelTask(
        "image-classification",
        "AutoModelForImageClassification",
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
    ModelTask(
        "sequence-classification",
        "AutoModelForSequenceClassification",
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    ModelTask(
        "image-text-to-text",
        "AutoModelForImageTextToText",
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
)
TASKS = {task.name: task for task in _TASKS}


def require_task(name: str) -> None:
    if name not in TASKS:
        guess = closest(name, TASKS)
        hint = f"did you mean {guess}? The" if guess else "the"
        raise BadInput(f"{name!r} is not a task.", f"{hint} tasks are {', '.join(TASKS)}.")


def choose_task(config: PretrainedConfig, name: str | None) -> str:
    """Checks `name` against the architecture. The default is the task that it was saved for."""
    offered = [task.name for task in TASKS.values() if task.class_names(config)]
    if not offered:
        raise BadInput(
            f"transformers has no {config.model_type} model for any of {', '.join(TASKS)}.",
            "describe the model and its loss in a Scenario, and verify that as FILE.py:NAME.",
        )
    if name is None:
        saved = set(config.architectures or ())
        named = [task for task in offered if saved & set(TASKS[task].class_names(config))]
        return (named or offered)[0]
    if name not in offered:
        raise BadInput(
            f"transformers has no {name} model for {config.model_type}.",
            f"choose the task from {', '.join(offered)}.",
        )
    return name
