from torch import Tensor

from instep import nn
from instep.model_parallel.initialize import model_group


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """Each token's loss, from logits [..., this rank's classes]. A label of -100 has none."""
    group = model_group()
    classes = vocab_parallel_logits.size(-1) * group.size
    return nn.vocab_parallel_cross_entropy(
        vocab_parallel_logits, target, classes, group, reduction="none"
    )
