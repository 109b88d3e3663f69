"""The training loop shared by all methods, with model selection and checkpointing."""

from fewshift.utils.errors import require_pytorch

require_pytorch("Training a network")
