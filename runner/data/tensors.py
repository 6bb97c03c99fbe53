from runner.data.datasets import DRAWS_PER_SAMPLE  # noqa: F401  # TRANSITION
from runner.tasks.classification.tensors import TensorSplit  # noqa: F401
