"""How much each micro-batch counts in `forward_backward`, when a loss masks labels of its own."""

import pytest
import torch
from common import assert_close
from torch import nn
from torch.nn import functional as F

import instep
from support import counting, launch_by

pytestmark = pytest.mark.filterwarnings("ignore:The xla device keeps compiling")

WORDS, PAD = 9, 0


def new_model():
    generator = torch.Generator().manual_seed(0)
    return nn.Embedding.from_pretrained(torch.randn(WORDS, WORDS, generator=generator), False)


def ids(padded=(), rows=4, length=5):
    x = torch.arange(rows * length).view(rows, length) % (WORDS - 1) + 1
    x[list(padded), 2:] = PAD
    return x


def masking(output, x):
    return F.cross_entropy(output.flatten(0, 1), x.masked_fill(x == PAD, -100).flatten())


def deriving(output, x):
    """Its labels are no tensor of the batch."""
    return F.cross_entropy(output.flatten(0, 1), (x // 2).masked_fill(x == PAD, -100).flatten())


def selecting(output, x):
    return F.cross_entropy(output[x != PAD], x[x != PAD] // 2)


def with_a_head(output, x):
    head = torch.eye(WORDS, device=x.device)
    return F.linear_cross_entropy(
        output.flatten(0, 1), head, (x.flatten() + 1) // 2, ignore_index=PAD
    )


def two_heads(output, x):
    return deriving(output, x) + F.cross_entropy(output[:, 0], x[:, 1] // 2)


def step(model, x, loss, micro_batches=2, **options):
    model.zero_grad()
    value = instep.forward_backward(model, x, micro_batches, loss, **options)
    instep.sync()
    return value.cpu(), model.weight.grad.cpu()


def eager(loss_of):
    model = new_model()
    (value := loss_of(model)).backward()
    return value.detach(), model.weight.grad


def settled(loss, model=None):
    model = model or new_model().to("xla")
    for _ in range(4):
        step(model, ids(), loss)
    return model


@pytest.mark.parametrize("loss", [masking, deriving, selecting, with_a_head])
def test_labels_that_only_a_late_batch_masks_get_their_weight_or_raise(loss):
    model, x = settled(loss), ids(padded=[3])
    with pytest.raises(ValueError, match="Pass weight="):
        step(model, x, loss)
    found = step(model, x, loss, weight=lambda part: (part != PAD).sum())
    assert_close(found, eager(lambda plain: loss(plain(x), x)))


@pytest.mark.parametrize("loss", [masking, deriving])
def test_the_first_micro_batch_counts_by_what_its_loss_has_counted(loss):
    x = ids(padded=[0])
    assert_close(step(settled(loss), x, loss), eager(lambda plain: loss(plain(x), x)))


def test_labels_on_the_device_are_checked_there_in_the_same_programs(all_on_device):
    model, x = settled(masking), ids(padded=[0])
    with counting() as grown:
        found = step(model, x, masking)
    assert_close(found, eager(lambda plain: masking(plain(x), x)))
    assert (grown["compilations"], grown["executions"], grown["fallbacks"]) == (0, 2, {})
    with pytest.raises(RuntimeError, match=r"test_weighing\.py.*Pass weight="):
        step(model, ids(padded=[3]), masking)


def test_a_compiled_loss_is_watched_too():
    class Model(nn.Embedding):
        def forward(self, x):
            return masking(super().forward(x), x)

    model = Model(WORDS, WORDS).to("xla")
    model.compile(backend="instep")
    settled(None, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(model, ids(), None)
        with pytest.raises(ValueError, match="Pass weight="):
            step(model, ids(padded=[3]), None)


def on_replica(batches, loss, micro_batches):
    model = instep.parallelize(new_model(), instep.Mesh(data=2))
    return [step(model, each[instep.ordinal()], loss, micro_batches) for each in batches][-1]


@pytest.mark.parametrize(
    ("last", "micro_batches"), [((ids(), ids(padded=[3])), 1), ((ids(), ids(length=9)), 2)]
)
def test_replicas_count_by_their_labels_and_not_their_rows(last, micro_batches):
    batches = [(ids(), ids())] * 2 + [last]
    whole = torch.cat([x.flatten() for x in last])[None]
    for found in launch_by("threads", on_replica, batches, deriving, micro_batches, replicas=2):
        assert_close(found, eager(lambda plain: deriving(plain(whole), whole)))


def test_two_cross_entropies_must_be_in_one_proportion_on_all_replicas():
    whole = torch.cat([ids(), ids(rows=3)])
    found = launch_by("threads", on_replica, [(ids(), ids(rows=3))], two_heads, 2, replicas=2)
    assert_close(found[0], eager(lambda plain: two_heads(plain(whole), whole)))
    with pytest.raises(Exception, match="Pass weight="):
        launch_by("threads", on_replica, [(ids(), ids(length=9))], two_heads, 2, replicas=2)
