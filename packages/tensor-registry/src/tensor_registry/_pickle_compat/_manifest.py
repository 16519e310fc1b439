"""The path of pickled manifests in release 0.1.0."""

from tensor_registry._metadata.manifest import Manifest, TensorInfo

__all__ = ["Manifest", "TensorInfo"]
