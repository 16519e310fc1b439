"""Builds the model that `audit` is given, from a user's factory or from a Hugging Face name."""

import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from tensor_registry import _loader
from tensor_registry._cli import shell
from tensor_registry._errors import RegistryError


def build(name: str, *, weights: bool) -> torch.nn.Module:
    name = name.strip()
    if name.startswith("~"):
        name = str(shell.expand_path(name))
    is_factory = ":" in name and not Path(name).is_dir()
    if not is_factory and name.endswith(".py"):
        raise RegistryError(f"name the function that builds the model too, as in {name}:build.")
    with redirect_stdout(sys.stderr):  # standard output is for the result
        try:
            model = _from_factory(name) if is_factory else _from_hub(name, weights)
        except RegistryError:
            raise
        except Exception as error:
            message = f"cannot build {name}: {describe_error(error)}."
            if not is_factory:
                message += " Name a Hugging Face model or folder, or MODULE:FACTORY."
            raise RegistryError(message) from error
    if not isinstance(model, torch.nn.Module):
        raise RegistryError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def describe_error(error: Exception) -> str:
    """Return the type and message of an error from a user's code, without a final period."""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}"


def _from_factory(name: str) -> object:
    found = _loader.load(name)
    return found if isinstance(found, torch.nn.Module) else found()


def _from_hub(name: str, weights: bool) -> object:
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError as error:
        raise RegistryError(
            f"{name} is taken for a Hugging Face name, which needs: pip install transformers. "
            "For a model of your own, give MODULE:FACTORY."
        ) from error
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    known = (getattr(transformers, cls, None) for cls in config.architectures or ())
    cls = next(filter(None, known), None) or transformers.MODEL_MAPPING[type(config)]
    # Quantization happens as the weights are loaded.
    if weights or getattr(config, "quantization_config", None):
        return cls.from_pretrained(name, use_safetensors=True)
    with torch.device("meta"):
        return cls(config)
