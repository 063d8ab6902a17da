"""The layers of instep.nn, and plans for models of one's own, against one eager device."""

import contextlib
import copy
import math
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import instep
from instep.nn import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    copy_to_region,
    gather_from_region,
    reduce_from_region,
    scatter_to_region,
    vocab_parallel_cross_entropy,
)


def launch(fn, *args, replicas=2):
    return instep.launch(fn, args, replicas, threads=True)


def gradients(model):
    """Whole, through the path that gathers weights."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
    return instep.full_state_dict(model)


def eager_gradients(model):
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters(remove_duplicate=False)
    }


class Language(nn.Module):
    """The same model from either family of layers."""

    def __init__(self, parallel, device):
        super().__init__()
        table, column, row = nn.Embedding, nn.Linear, nn.Linear
        if parallel:
            table, column, row = VocabParallelEmbedding, ColumnParallelLinear, RowParallelLinear

        def options(**given):
            return {"device": device, **(given if parallel else {})}

        self.parallel = parallel
        self.words = table(5, 8, padding_idx=3, **options())  # One of 4 ranks gets no word.
        self.wide = column(8, 7, **options(gather_output=True))
        self.pair = column(7, 16, **options(fused=2, gather_output=True))
        self.narrow = row(16, 8, **options(input_is_parallel=False))
        self.gated = column(8, 24, **options(fused=2, heads=4))
        self.down = row(12, 8, **options())
        self.head = column(8, 5, **options())
        self.head.weight = self.words.weight

    def forward(self, ids, labels):
        x = self.narrow(self.pair(self.wide(self.words(ids)).tanh()))
        gate, value = self.gated(x).relu_().chunk(2, -1)
        logits = self.head(x + self.down(gate * value))
        if self.parallel:
            return vocab_parallel_cross_entropy(logits, labels, 5)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("degree", [1, 4])
def test_layers_start_and_learn_as_torchs_do(degree):
    ids, labels = torch.randint(5, (2, 3, 6))
    labels[0, :2] = -100

    def replica():
        models = []
        for parallel in False, True:
            torch.xla.manual_seed(3)  # Threads share the CPU's generator.
            models.append(Language(parallel, instep.device()))
        plain, model = models[0].cpu(), models[1]
        assert_close(instep.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)
        loss, expected = (
            model(ids.to(instep.device()), labels.to(instep.device())),
            plain(ids, labels),
        )
        loss.backward()
        expected.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert_close(norm.cpu(), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        assert_close(loss.cpu(), expected)
        assert_close(gradients(model), eager_gradients(plain))

    launch(replica, replicas=degree)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_label_smoothing_with_logits_near_a_thousand(reduction):
    logits = (1000 + torch.randn(6, 7)).requires_grad_()
    labels = torch.tensor([0, 6, 2, 3, 4, 2])
    options = {"ignore_index": 2, "label_smoothing": 0.1, "reduction": reduction}

    def replica():
        own = F.pad(logits.detach(), (0, 1)).chunk(2, -1)[instep.ordinal()]
        own = own.to(instep.device()).requires_grad_()
        loss = vocab_parallel_cross_entropy(own, labels.to(own.device), 7, **options)
        loss.sum().backward()
        return loss.detach(), instep.all_gather(own.grad, -1)

    expected = F.cross_entropy(logits, labels, **options)
    expected.sum().backward()
    for loss, grad in launch(replica):
        assert_close((loss, grad), (expected.detach(), F.pad(logits.grad, (0, 1))))


def test_region_mappings_have_megatrons_derivatives():
    def replica():
        rank, found = instep.ordinal(), []
        for name in "copy_to", "reduce_from", "scatter_to", "gather_from":
            x = (torch.tensor([1.0, 2.0]) + 10 * rank).to(instep.device()).requires_grad_()
            y = getattr(instep.nn, f"{name}_region")(x)
            y.backward((torch.arange(len(y)) + 1.0 + rank).to(x.device))
            found.append((y.detach(), x.grad))
        return [(y.tolist(), grad.tolist()) for y, grad in found]

    assert launch(replica)[1] == [
        ([11, 12], [3, 5]),
        ([12, 14], [2, 3]),
        ([12], [1, 2]),
        ([1, 2, 11, 12], [4, 5]),
    ]


class Attention(nn.Module):
    """Whole parameters, and a whole activation, enter between the split layers."""

    def __init__(self):
        super().__init__()
        self.num_heads = 4
        self.qkv, self.out = nn.Linear(8, 48), nn.Linear(16, 8)
        self.query_norm = nn.RMSNorm(4)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.gate = nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.query_norm(q) * self.temperature, k, v)
        gate = self.gate(x).sigmoid()
        return self.out(mixed.transpose(1, 2).flatten(2) * gate) * gate


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), Attention()

    def forward(self, x):
        return x + self.attention(self.norm(x))


PLAN = {"qkv": "column:3", "*.out": "row"}


@pytest.mark.parametrize("style", ["column:3", "column_local:3"])
@pytest.mark.parametrize("frozen", [(), ("0.norm", "0.attention.qkv")])
def test_a_norm_that_all_heads_share_gets_the_whole_gradient(frozen, style):
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 6, 8)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)

    def step(model, x):
        for _ in range(2):  # What has accumulated must not be summed again.
            model(x).square().mean().backward()
        grads = [p.grad for p in model.parameters() if p.requires_grad]
        largest = torch.nn.utils.get_total_norm(grads, math.inf)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        torch.optim.SGD(model.parameters(), 1).step()
        return largest.item(), norm.item()

    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), PLAN | {"qkv": style})
        norms = step(model, x.to(instep.device()))
        instep.assert_replicas_equal(model)
        return norms, instep.full_state_dict(model)

    results = launch(replica, model)
    expected = step(model, x), model.state_dict()
    for result in results:
        assert_close(result, expected, rtol=1e-5, atol=1e-6)


class Exits(nn.Module):
    """Regions that no row layer closes. Without a group, it is the same model on one device."""

    def __init__(self):
        super().__init__()
        self.group = None
        self.up, self.down, self.head = nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 8)
        self.norm, self.gain = nn.RMSNorm(2), nn.Parameter(torch.randn(8))
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, labels):
        def mapped(mapping, x):
            return mapping(x, group=self.group) if self.group else x

        def loss(logits):
            if self.group:
                return vocab_parallel_cross_entropy(logits, labels, 8, self.group)
            return F.cross_entropy(logits, labels)

        normed = self.norm(self.up(x).unflatten(-1, (-1, 2))).flatten(-2)
        gathered = mapped(gather_from_region, normed * mapped(scatter_to_region, self.gain))
        # Parts that are read directly have their whole gradients already.
        down, head = (
            y.weight.to_local() if self.group else y.weight for y in (self.down, self.head)
        )
        x = mapped(reduce_from_region, F.linear(self.up(x) * self.temperature, down))
        by_hand = F.linear(mapped(copy_to_region, x), head)
        return gathered.sin().mean() + loss(self.head(x) * self.temperature) + loss(by_hand)


@pytest.mark.parametrize(("shard", "frozen"), [(None, False), (None, True), ("parameters", False)])
def test_shared_parameters_get_whole_gradients_however_a_region_ends(shard, frozen):
    model, x, labels = Exits(), torch.randn(4, 4), torch.tensor([0, 7, 3, 4])
    model.up.requires_grad_(not frozen)

    def replica(model):
        mesh = instep.Mesh(data=2, tensor=2)
        plan = {"up": "column_local", "down": "row", "head": "column_local"}
        instep.parallelize(model, mesh, plan, shard)
        model.group = mesh["tensor"]
        batch = (each.chunk(2)[mesh["data"].rank].to(instep.device()) for each in (x, labels))
        model(*batch).backward()
        return gradients(model)

    results = launch(replica, model, replicas=4)
    model(x, labels).backward()
    assert_close(results, [eager_gradients(model)] * 4)


def test_a_region_opened_by_hand_may_hold_plain_tensors_as_shards():
    x, up, down = (torch.randn(4, 4, requires_grad=True) for _ in range(3))

    def replica():
        parts = x, up.chunk(2, 1)[instep.ordinal()], down.chunk(2)[instep.ordinal()]
        own = [part.detach().to(instep.device()).requires_grad_() for part in parts]
        reduce_from_region(copy_to_region(own[0]) @ own[1] @ own[2]).sin().sum().backward()
        return own[0].grad, instep.all_gather(own[1].grad, 1), instep.all_gather(own[2].grad, 0)

    expected = torch.autograd.grad((x @ up @ down).sin().sum(), (x, up, down))
    assert_close(launch(replica), [expected] * 2)


def test_own_layers_must_be_split_over_the_tensor_axis():
    x = torch.randn(4, 4)

    def replica():
        mesh, device = instep.Mesh(data=2, tensor=2), instep.device()

        def build(column, row, **options):
            torch.xla.manual_seed(3)
            return nn.Sequential(*(kind(4, 4, device=device, **options) for kind in (column, row)))

        layers = ColumnParallelLinear, RowParallelLinear
        for group in None, mesh["data"]:
            with pytest.raises(ValueError, match=r'Build it with group=mesh\["tensor"\]'):
                instep.parallelize(build(*layers, group=group), mesh)
        plain = build(nn.Linear, nn.Linear).cpu()
        model = instep.parallelize(build(*layers, group=mesh["tensor"]), mesh)
        model(x.chunk(2)[mesh["data"].rank].to(device)).square().mean().backward()
        plain(x).square().mean().backward()
        assert_close(gradients(model), eager_gradients(plain))

    launch(replica, replicas=4)


class SequenceBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.unused = nn.LayerNorm(4), nn.LayerNorm(4)
        self.mlp = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, x):
        return x * self.norm.weight + checkpoint(self.mlp, self.norm(x), use_reentrant=True)


class Penalized(nn.Module):
    """Its block's whole parameters are also used on all the tokens."""

    def __init__(self):
        super().__init__()
        self.block = SequenceBlock()

    def forward(self, x):
        penalty = self.block.norm.weight.square().sum() + self.block.mlp[2].bias.square().sum()
        return self.block.norm(self.block(x)).sin().mean() + penalty


@pytest.mark.parametrize("shard", [None, "optimizer", "parameters"])
def test_sequence_parallelism_sums_only_the_blocks_part_of_a_gradient(shard):
    model, xs = Penalized(), torch.randn(2, 2, 4, 4)

    def replica(model):
        mesh = instep.Mesh(data=2, tensor=2)
        plan = {"mlp.1": "column", "mlp.2": "row", "block": "block"}
        instep.parallelize(model, mesh, plan, shard, sequence_parallel=True)
        for x, context in zip(xs, (instep.no_sync(model), contextlib.nullcontext()), strict=True):
            with context:
                model(x.chunk(2)[mesh["data"].rank].to(instep.device())).backward()
        assert model.block.unused.weight.grad is None
        return gradients(model)

    results = launch(replica, model, replicas=4)
    for x in xs:
        model(x).backward()
    assert_close(results, [eager_gradients(model)] * 4)


def test_a_frozen_model_needs_no_gradient():
    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), {"0": "column", "2": "row"})
        return model(torch.ones(2, 4, device=instep.device())).requires_grad

    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    assert launch(replica, model.requires_grad_(False)) == [False, False]


def test_every_replica_starts_from_the_first_ones_weights():
    def replica(model):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(instep.ordinal())
        instep.parallelize(model, instep.Mesh(data=2, tensor=2), PLAN)
        instep.assert_replicas_equal(model)
        return instep.full_state_dict(copy.deepcopy(model))  # A copy knows its layout too.

    model = Block()
    assert_close(launch(replica, model, replicas=4)[0], model.state_dict(), rtol=0, atol=0)


class Probe(nn.Module):
    def forward(self, x):
        self.mask = F.dropout(torch.ones(64, device=x.device))
        return x


@pytest.mark.parametrize("by_sequence", [False, True])
def test_dropout_differs_exactly_where_parts_have_their_own_shape(by_sequence):
    block = OrderedDict(up=nn.Linear(4, 4), inside=Probe(), down=nn.Linear(4, 4), between=Probe())
    model = nn.Sequential(OrderedDict(before=Probe(), block=nn.Sequential(block), after=Probe()))

    def replica(model):
        plan = {"up": "column_local", "down": "row", "block": "block"}
        instep.parallelize(model, instep.Mesh(data=2, tensor=2), plan, None, by_sequence)
        model(torch.ones(1, 2, 4, device=instep.device()))
        return [tuple(each.mask.tolist()) for each in model.modules() if isinstance(each, Probe)]

    before, inside, between, after = zip(*launch(replica, model, replicas=4), strict=True)
    for masks in before, between, after:
        assert masks[0] == masks[1] != masks[2] == masks[3]
    assert len(set(inside)) == 4


def test_dropout_follows_the_region_mappings():
    def replica():
        x = torch.ones(64, device=instep.device())
        column = ColumnParallelLinear(64, 64, device=x.device)
        torch.xla.manual_seed(3)
        steps = (
            lambda: gather_from_region(column(x)),
            lambda: scatter_to_region(x),
            lambda: reduce_from_region(column(x)),
        )
        return [(F.dropout(step()) != 0).tolist() for step in steps]

    assert [a == b for a, b in zip(*launch(replica), strict=True)] == [True, False, True]


def test_an_overflow_in_one_shard_skips_the_step_everywhere():
    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), PLAN)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("xla", 4)
        before = instep.full_state_dict(model)
        with torch.autocast("xla", torch.float16):
            loss = model(torch.ones(1, 2, 8, device=instep.device())).float().mean()
        scaler.scale(loss).backward()
        model.attention.qkv.weight.grad.mul_(math.inf if instep.ordinal() else 1.0)
        scaler.step(optimizer)
        scaler.update()
        assert_close(instep.full_state_dict(model), before, rtol=0, atol=0)
        return scaler.get_scale()

    assert launch(replica, Block()) == [2, 2]


def test_tensor_peers_load_the_same_batch():
    def replica():
        rows = torch.utils.data.DataLoader(range(16), batch_size=2, shuffle=True)
        batches = instep.loader(rows, instep.Mesh(data=2, tensor=2))
        return [row for batch in batches for row in batch.tolist()]

    first, its_peer, second, other_peer = launch(replica, replicas=4)
    assert (first, second) == (its_peer, other_peer)
    assert sorted(first + second) == list(range(16))


@pytest.mark.cpu_only("it counts the pages of the CPU's buffers")
def test_memory_falls_with_the_degree():
    """In processes, since threads share one count of memory."""

    def measure(degree):
        model = nn.Sequential(nn.Embedding(4001, 256), nn.Linear(256, 2048), nn.Linear(2048, 256))
        plan = {"0": "vocabulary", "1": "column", "2": "row"}
        before = instep.metrics()["memory_bytes"]
        torch.xla.reset_peak_memory_stats()
        instep.parallelize(model, instep.Mesh(data=4 // degree, tensor=degree), plan)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.arange(4, device=instep.device())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        instep.sync(wait=True)
        after = instep.metrics()
        return optimizer, torch.tensor([after["memory_bytes"], after["peak_memory_bytes"]]) - before

    def replica():
        # The optimizers are kept, so that nothing is freed during a later measurement.
        return [used for _, used in [measure(degree) for degree in (1, 2, 4)]]

    for whole, half, quarter in instep.launch(replica, replicas=4):
        assert_close(half / whole, torch.full((2,), 1 / 2), rtol=0.15, atol=0)
        assert_close(quarter / whole, torch.full((2,), 1 / 4), rtol=0.15, atol=0)


def test_mistakes_are_named():
    def replica(block):
        mesh, device = instep.Mesh(tensor=2), instep.device()

        def refused(message, plan, model=block, **options):
            with pytest.raises((ValueError, TypeError), match=message):
                instep.parallelize(copy.deepcopy(model), mesh, plan, **options)

        refused("no plan for a Block", None)
        refused("'qvk' matches no module", {"qvk": "column"})
        refused("'colwise' is not a style", {"qkv": "colwise"})
        refused("both 'column' and 'row'", {"qkv": "column", "attention.q*v": "row"})
        refused("norm is a LayerNorm", {"norm": "row"})
        refused("48 outputs, not 5 equal", {"qkv": "column:5"})
        refused("needs to know the model's blocks", PLAN, sequence_parallel=True)
        refused("9 output features.*among 1, 3, 9", {"0": "column"}, nn.Sequential(nn.Linear(2, 9)))
        tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        tied[1].weight = tied[0].weight
        refused("0 and 1 share a weight", {"0": "column", "1": "row"}, tied)

        model = nn.Sequential(block)
        instep.parallelize(model, mesh, {**PLAN, "0": "block"}, sequence_parallel=True)
        with pytest.raises(ValueError, match="already parallel"):
            instep.parallelize(model, mesh, PLAN)
        with pytest.raises(ValueError, match=r"3 heads.*among 1, 3\."):
            ColumnParallelLinear(6, 18, fused=3, heads=3)
        with pytest.raises(ValueError, match="input_is_parallel=False"):
            RowParallelLinear(4, 4, device=device)(torch.ones(4, device=device))
        with pytest.raises(ValueError, match="not the tensor axis"):
            instep.parallelize(RowParallelLinear(4, 4), instep.Mesh(data=2))
        labels = torch.tensor([0, 7], device=device)
        with pytest.raises(ValueError, match="Gathered logits go to"):
            vocab_parallel_cross_entropy(torch.ones(2, 8, device=device), labels, 8)
        # The 8th class is padding, which a rank does hold.
        with pytest.raises(IndexError, match="out of range"):
            vocab_parallel_cross_entropy(torch.ones(2, 4, device=device), labels, 7).item()

    launch(replica, Block())
