"""Versions of a model's weights, for a trainer to publish and for engines to load."""

from tensortier.weights._tensors import TensorInfo
from tensortier.weights._weights import Version, VersionInfo, Weights

__all__ = ["TensorInfo", "Version", "VersionInfo", "Weights"]
