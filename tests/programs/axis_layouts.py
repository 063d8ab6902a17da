"""Pipelines, divided sequences and divided experts. Jobs are forks, which share the imports."""

import copy
import gc
import math
import os
import weakref

import decoders
import peft
import torch
import torch.distributed.pipelining
import transformers
from common import error_of, folder, record
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import instep
from instep._launch.spawning import spawn

OPTIONS = "shard", "interleave", "sequence_parallel"
# Each new axis, each pair of axes, and three together.
LAYOUTS = [
    "pipeline=2", "context=2", "expert=2", "pipeline=2 data=2", "pipeline=2 context=2",
    "pipeline=2 tensor=2", "pipeline=2 expert=2", "data=2 context=2", "context=2 tensor=2",
    "data=2 expert=2", "expert=2 context=2", "expert=2 tensor=2", "data=2 tensor=2",
    "pipeline=2 data=2 tensor=2 shard=parameters sequence_parallel=1",
    "data=2 context=2 tensor=2 shard=optimizer",
    "pipeline=2 data=2 expert=2 shard=parameters",
]  # fmt: skip
CASES = [("mixtral", each) for each in LAYOUTS if "context=2 tensor=2 shard" not in each]
CASES += [("llama", each) for each in LAYOUTS if "expert" not in each]


def parse(layout):
    pairs = [each.split("=") for each in layout.split()]
    given = {key: int(value) if value.isdigit() else value for key, value in pairs}
    return given, {key: given.pop(key) for key in OPTIONS if key in given}


def job(layout, work, strict=True):
    """Calls `work` on each replica, with a function that spreads a model, and the mesh."""
    sizes, options = parse(layout)
    os.environ["INSTEP_STRICT"] = str(int(strict))

    def replica():
        mesh = instep.Mesh(**sizes)
        return work(lambda model, **more: instep.parallelize(model, mesh, **options | more), mesh)

    return spawn(replica, math.prod(sizes.values()), "fork")


def alone(work):
    """This process may not run a backward pass, or it could fork no more."""
    return spawn(work, 1, "fork")[0]


def steps(count=decoders.STEPS, **sizes):
    return [decoders.batch(step, **sizes) for step in range(count)]


def against_one_device(layout, model, batches, micro_batches=2, **options):
    def work(spread, mesh):
        optimizer = decoders.sgd(spread(model))
        history = decoders.on_mesh(model, optimizer, mesh, batches, micro_batches)
        weights, before = instep.full_state_dict(model), instep.metrics()["compilations"]
        decoders.on_mesh(model, optimizer, mesh, batches[-1:], micro_batches)
        counts = instep.metrics()
        return (history, weights), counts["compilations"] - before, counts["fallbacks"]

    return job(layout, work, **options), alone(lambda: decoders.on_one_device(model, batches))


def layouts():
    found = {}
    for family, layout in CASES:
        # Under these, the balancing loss is not the whole batch's.
        is_whole = family == "mixtral" and ("expert" in layout or "data" not in layout)
        model = decoders.build(family, **{"output_router_logits": True} if is_whole else {})
        batches = steps(2) * 2
        found[family, layout] = against_one_device(layout, model, batches, 1 if is_whole else 2)
    return found


def checkpointed(family, use_reentrant):
    model = decoders.build(family)
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    return model


def adapted(family="llama", targets="all-linear", **changes):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(decoders.build(family, **changes), config)


def frozen_start():
    model = decoders.build("llama", tie_word_embeddings=False)
    for module in model.model.embed_tokens, model.model.layers[0]:
        module.requires_grad_(False)
    return model


def ragged(step):
    """Its replicas get three rows and two."""
    return decoders.batch(step, length=9 + step, rows=5)


def variants():
    deep = decoders.build("gpt2", num_hidden_layers=7)
    balanced = decoders.build("mixtral", output_router_logits=True)
    odd, uneven = steps(2, length=11), [ragged(0), ragged(1)]
    cases = {
        "interleaved": ("pipeline=3 interleave=2", deep, steps(2), 7),
        "more stages than rows": ("pipeline=3", deep, steps(2, rows=2), 8),
        "changing shapes": ("pipeline=2 data=2", decoders.build("llama"), uneven, 4),
        "adapters": ("pipeline=2 context=2", adapted(), steps(2), 2),
        "adapted mixture": (
            "pipeline=2 expert=2",
            adapted("mixtral", ["q_proj"], output_router_logits=True),
            steps(2),
            1,
        ),
        "frozen stage": ("pipeline=2", frozen_start(), steps(2), 2),
        "reentrant checkpoints": ("pipeline=2", checkpointed("llama", True), steps(2), 2),
        "odd length": ("context=4", checkpointed("mixtral", False), odd, 2),
        "odd length, split": (
            "context=2 tensor=2 sequence_parallel=1",
            decoders.build("gpt2"),
            odd,
            1,
        ),
        "manual attention": (
            "context=2",
            decoders.build("llama", attn_implementation="eager"),
            odd,
            1,
        ),
        "uneven tokens": ("expert=2", balanced, uneven, 1),
        "uneven, recomputed": ("expert=2", checkpointed("mixtral", False), uneven, 2),
    }
    return {name: against_one_device(*case, strict=False) for name, case in cases.items()}


class Block(nn.Module):
    """It mixes tokens in a way that has no rule, and passes on a pair."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.out = nn.Linear(8, 8)

    def forward(self, x, carry):
        mixed = self.norm(self.mix(x.transpose(1, 2))).transpose(1, 2)
        return x + self.out(mixed.tanh()), carry + mixed.mean()


class Custom(nn.Module):
    def __init__(self, skips=None):
        super().__init__()
        self.skips, self.scale = skips, nn.Parameter(torch.tensor(0.5))
        self.words = nn.Embedding(9, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head, self.spare = nn.Linear(8, 9), nn.Linear(2, 2)

    def forward(self, ids):
        x = first = self.words(ids) * self.scale
        carry = x.new_zeros(())
        for block in self.blocks:
            x, carry = block(x, carry)
        return self.head(self.skips(x, first) if self.skips else x) * self.scale + carry


def pair(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    ids, labels = torch.randint(9, (2, 4, 6), generator=generator)
    return ids.to(device), labels.masked_fill(ids < 3, -1).to(device)


def token_loss(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch[1].flatten(), ignore_index=-1)


def own_model():
    model = Custom()

    def train(device):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        for _ in range(2):
            for _ in range(2):  # Gradients add up.
                if device == "cpu":
                    parts = list(zip(*(x.chunk(2) for x in pair()), strict=True))
                    shares = [(x[1] >= 0).sum() / (pair()[1] >= 0).sum() for x in parts]
                    loss = sum(
                        token_loss(model(x[0]), x) * w for x, w in zip(parts, shares, strict=True)
                    )
                    loss.backward()
                else:
                    loss = instep.forward_backward(model, pair(device), 2, token_loss)
            norms = [
                nn.utils.clip_grad_norm_(model.parameters(), 1, math.inf),
                model.head.weight.grad.norm(),
            ]
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            output = model.eval()(pair(device)[0])
        return [x.detach().cpu() for x in (loss, *norms, output)], instep.full_state_dict(model)

    def work(spread, _):
        spread(model)
        return train("xla")

    return [*job("pipeline=3", work), *job("context=2", work)], alone(lambda: train("cpu"))


def lent_to_every_stage():
    """OPT defines its last norm before its blocks."""
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = transformers.OPTConfig(vocab_size=decoders.WORDS, dropout=0.0, **sizes)
    model = transformers.OPTForCausalLM(config)

    def work(spread, mesh):
        spread(model, plan={"decoder.final_layer_norm": "every_stage"})
        history = decoders.on_mesh(model, decoders.sgd(model), mesh, steps(2))
        return history, instep.full_state_dict(model)

    return job("pipeline=3", work), alone(lambda: decoders.on_one_device(model, steps(2)))


def compiled():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(2, 6, 4)

    def gradients(call, device):
        call(x.to(device)).square().mean().backward()
        return [each.grad.cpu() for each in model.parameters()]

    def work(spread, _):
        return gradients(torch.compile(spread(model), backend="instep"), "xla")

    return job("context=2", work), alone(lambda: gradients(model, "cpu"))


def evaluation():
    model, batch = decoders.build("mixtral").eval(), decoders.batch(0)
    prompt = {"input_ids": batch["input_ids"][:1, :3], "max_new_tokens": 2, "use_cache": False}

    @torch.no_grad()
    def work(spread, mesh):
        own = decoders.own_rows(batch, mesh)
        logits = spread(model)(**own).logits
        words = model.generate(**prompt | {"input_ids": prompt["input_ids"].to("xla")})
        loss = instep.forward_backward(model, own, 2)
        twin = copy.deepcopy(model)(**own).logits
        # The first replica reads these alone.
        return not instep.ordinal() and [x.cpu() for x in (logits[:4], twin[:4], loss, words)]

    @torch.no_grad()
    def expected():
        output = model(**batch)
        return [output.logits[:4], output.logits[:4], output.loss, model.generate(**prompt)]

    found = [
        job(x, work, strict=False)[0]
        for x in ("pipeline=2 expert=2", "pipeline=2 tensor=2", "context=2")
    ]
    return found, alone(expected)


def checkpoints():
    """Each layout takes one step, from what the one before has saved."""
    chain = [
        "pipeline=2 tensor=2",
        "expert=2 context=2",
        "pipeline=2 interleave=2",
        "data=2 expert=2 shard=parameters",
        "data=1",
    ]
    model = decoders.build("mixtral", num_hidden_layers=4, tie_word_embeddings=True)
    batches, path = steps(len(chain)), folder() / "checkpoint"

    def adam(model):
        return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)

    def work(spread, mesh):
        optimizer = adam(spread(model))
        state = {"model": model, "optimizer": optimizer}
        done = instep.load(path, **state)["step"] if path.exists() else 0
        decoders.on_mesh(model, optimizer, mesh, [batches[done]])
        instep.save(path, **state, step=done + 1)
        return instep.full_state_dict(model)

    ends = [job(layout, work)[0] for layout in chain]
    return ends[-1], alone(lambda: decoders.on_one_device(model, batches, adam)[1])


def pretrained():
    plain = decoders.build("llama")
    plain.save_pretrained(folder() / "weights")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(plain.config)

    def work(spread, mesh):
        optimizer = decoders.sgd(spread(model, weights=folder() / "weights"))
        return decoders.on_mesh(model, optimizer, mesh, steps(2)), instep.full_state_dict(model)

    return job("pipeline=2", work)[0], alone(lambda: decoders.on_one_device(plain, steps(2)))


def loaders():
    def work(_, mesh):
        source = torch.utils.data.DataLoader(torch.arange(8), 2)
        return torch.cat(list(instep.loader(source, mesh))).tolist()

    return job("pipeline=2 expert=2", work)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.masks = nn.Parameter(torch.ones(64)), []

    def forward(self, x):
        mask = F.dropout(torch.ones_like(x), 0.5)
        self.masks.append(mask.detach())
        return x * self.weight + mask


def dropout():
    model = nn.Sequential(Dropping(), Dropping())

    def work(spread, _):
        spread(model)
        for _ in range(2):
            instep.forward_backward(model, torch.ones(2, 1, 64), 2, lambda y, _: y.mean())
        masks = [tuple(x.flatten().tolist()) for block in model for x in block.masks]
        return masks, torch.rand(2, device="xla").tolist()

    def in_context(spread, mesh):
        torch.manual_seed(3)
        noisy = spread(decoders.build("gpt2", resid_pdrop=0.2, attn_pdrop=0.2))
        torch.manual_seed(4)
        return decoders.on_mesh(noisy, decoders.sgd(noisy), mesh, steps(2), 1)

    return job("pipeline=2", work), [job(x, in_context)[0] for x in ("context=2", "data=1")]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(4))

    def forward(self, x, recomputes):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return x


def recomputed_dropout():
    """The loss also takes a list with an entry for each row."""
    model, batch = Noisy(), {"x": torch.randn(4, 8), "scales": [1, 2, 0, 4]}

    def scaled(output, batch):
        return sum(x.mean() * by for x, by in zip(output, batch["scales"], strict=True)) / 2

    def work(spread, _):
        spread(model)
        grads = []
        for recomputes in False, True:
            torch.manual_seed(0)
            instep.forward_backward(model, batch | {"recomputes": recomputes}, 2, scaled)
            grads.append([x.grad.cpu() for x in model.parameters()])
            model.zero_grad()
        return grads

    return job("pipeline=2", work)[0]


def computed_weights():
    model = decoders.build("mixtral")
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["mlp.experts.down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    head = model.base_model.model.lm_head

    def pruned():
        prune.custom_from_mask(head.requires_grad_(), "weight", torch.ones_like(head.weight).tril())
        return model

    def work(spread, mesh):
        head.requires_grad_()
        spread(model)
        history = decoders.on_mesh(pruned(), decoders.sgd(model), mesh, steps(2))
        return history, instep.full_state_dict(model)

    def refusal(spread, _):
        return error_of(lambda: spread(model))

    expected = alone(lambda: decoders.on_one_device(pruned(), steps(2)))
    return job("context=2", work)[0], expected, job("expert=2", refusal)[0]


def held_bytes():
    instep.sync(wait=True)
    gc.collect()
    return torch.xla.memory_allocated()


def memory():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}

    def state(spread, mesh):
        model = spread(decoders.build("mixtral", **sizes, num_local_experts=8))
        optimizer = torch.optim.AdamW(model.parameters())
        instep.forward_backward(model, decoders.own_rows(decoders.batch(0, rows=4), mesh))
        optimizer.step()
        return held_bytes()

    def activations(spread, _):
        model, ids = spread(decoders.build("llama", **sizes)), torch.ones(1, 512, dtype=torch.long)
        before = held_bytes()
        loss = model(ids.to("xla"), labels=ids.to("xla")).loss
        return held_bytes() - before, loss.item()

    found = {x: max(job(x, state, strict=False)) for x in ("data=1", "pipeline=4", "expert=4")}
    return found, {x: max(job(x, activations, strict=False))[0] for x in ("data=1", "context=4")}


def dropped():
    def work(spread, mesh):
        model = spread(decoders.build("mixtral", output_router_logits=True))
        decoders.on_mesh(model, decoders.sgd(model), mesh, steps(1))
        alive = weakref.ref(model)
        del model
        gc.collect()
        return alive() is not None

    return [*job("pipeline=2 expert=2", work), *job("context=2", work)]


def refusals():
    t5 = transformers.T5Config(d_model=8, d_ff=8, d_kv=2, num_layers=2, num_heads=2, vocab_size=9)
    ids = decoders.batch(0)["input_ids"]

    def of_layouts(_, __):
        def refusal(model, interleave=1, **sizes):
            return error_of(
                lambda: instep.parallelize(model, instep.Mesh(**sizes), interleave=interleave)
            )

        return {
            "few blocks": refusal(decoders.build("llama"), pipeline=2, interleave=2),
            "two stacks": refusal(transformers.T5Model(t5), pipeline=2),
            "no pipeline": refusal(decoders.build("llama"), data=2, interleave=2),
            "no experts": refusal(decoders.build("llama"), expert=2),
            "odd experts": refusal(decoders.build("mixtral", num_local_experts=3), expert=2),
            "odd heads": refusal(decoders.build("gpt2", num_attention_heads=1), context=2),
            "no blocks": refusal(nn.Linear(2, 2), context=2),
        }

    def of_calls(spread, _):
        model, x = spread(decoders.build("llama")), ids.to("xla")
        step = instep.forward_backward
        return {
            "plain backward": error_of(lambda: model(x, labels=x)),
            "cache": error_of(lambda: model.generate(x, max_new_tokens=1)),
            "block": error_of(lambda: model.model.layers[0](x)),
            "rows": error_of(lambda: step(model, {"input_ids": x, "labels": x[:3]}, 2)),
            "count": error_of(lambda: step(model, {"input_ids": x}, 0)),
        }

    def failure(model, batch, **options):
        def work(spread, _):
            return instep.forward_backward(spread(model), batch, 2, **options).item()

        return error_of(lambda: job("pipeline=2", work))

    def with_an_outside_parameter(spread, _):
        torch.optim.SGD(
            [*spread(Custom()).parameters(), nn.Parameter(torch.ones(1, device="xla"))]
        ).step()

    def masked_loss(output, batch):
        return token_loss(output, (None, batch[0].masked_fill(batch[0] < 3, -1)))

    def weighted_loss(output, batch):
        losses = F.cross_entropy(output.flatten(0, 1), batch[0].flatten(), reduction="none")
        return losses @ batch[0].flatten().float() / batch[0].sum()

    llama = decoders.build("llama")
    return {
        **job("data=2", of_layouts)[0],
        **job("pipeline=2", of_calls)[0],
        "skip connection": failure(Custom(torch.add), pair(), loss=token_loss),
        "mask from a weight": failure(Custom(lambda x, y: x * (y > 0)), pair(), loss=token_loss),
        "branch on a weight": failure(
            Custom(lambda x, y: x * 2 if y.sum().item() > 0 else x), pair(), loss=token_loss
        ),
        "outside": error_of(lambda: job("pipeline=2", with_an_outside_parameter)),
        "unknown labels": failure(Custom(), pair(), loss=masked_loss),
        "own mean": failure(Custom(), pair(), loss=weighted_loss),
        "no labels": failure(llama, {"input_ids": ids}),
        "hidden states": failure(llama, decoders.batch(0) | {"output_hidden_states": True}),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)  # A pool of threads would not survive a fork.
    transformers.logging.set_verbosity_error()
    for family in decoders.CONFIGS:
        decoders.build(family)  # Which imports its code.
    gc.freeze()  # In a fork, a collection would copy every page.
    cases = [layouts, variants, own_model, evaluation, checkpoints, pretrained, loaders, dropout]
    record(
        [
            *cases,
            lent_to_every_stage,
            compiled,
            recomputed_dropout,
            computed_weights,
            memory,
            dropped,
            refusals,
        ],
        0,
    )
