"""Puts gradsync in the place of PyTorch's `DistributedDataParallel` and of the backends of `torch.distributed`.

Importing this package registers the backend "gradsync", and changes nothing else until `install` is called.
"""

from . import _backend
from ._elastic import ElasticJob
from ._groups import default_group
from ._install import install
from ._labels import label_gradients
from ._wrapper import DistributedDataParallel

__all__ = ["DistributedDataParallel", "ElasticJob", "default_group", "install", "label_gradients"]

_backend.register()
