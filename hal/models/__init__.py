"""Reads a model's config into each layer's specs, without its weights and without running its code."""

from hal.models._model import ModelLayer, ModelSpecs, read_model

__all__ = ["ModelLayer", "ModelSpecs", "read_model"]
