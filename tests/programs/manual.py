"""Runs the manual's Python blocks. As a script, it runs those that need processes.

A block that is a fragment has a scene: a generator that yields the names which the block takes for
granted, gets back those that it has left, and checks them.
"""

import contextlib
import copy
import json
import os
import re
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import instep

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALONE, THREADS, PROCESSES = "one device", "4 threads", "2 processes"
SPMD = "4 devices, in spmd_api.py"
SCENES = {}


def fenced(page, language):
    """The first line's number and the text of each block."""
    text = page.read_text()
    for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield text.count("\n", 0, found.start(1)) + 1, found[1]


@dataclass
class Block:
    page: Path
    line: int
    source: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def scene(self):
        matches = (
            scene
            for (page, words), scene in SCENES.items()
            if page == self.page.name and words in self.source
        )
        return next(matches, (THREADS, None))

    def run(self):
        check = self.scene[1] and self.scene[1]()
        names = {"__name__": "manual", "torch": torch, "F": F, "DataLoader": DataLoader}
        names |= {"instep": instep, **(next(check) if check else {})}
        exec(compile("\n" * (self.line - 1) + self.source, self.page, "exec"), names)
        if check:
            with contextlib.suppress(StopIteration):
                check.send(names)


def blocks():
    return [Block(page, *block) for page in PAGES for block in fenced(page, "python")]


def scene(page, words, where=THREADS):
    """For the block of that page which holds those words."""

    def register(function):
        SCENES[page, words] = where, function
        return function

    return register


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def linear():
    layer = nn.Linear(4, 3)
    layer.load_state_dict({"weight": randn(3, 4), "bias": randn(3)})
    return layer


def everyone():
    return instep.Mesh(data=instep.world_size())


def own(x):
    return x.chunk(instep.world_size())[instep.ordinal()].to(instep.device())


_building = threading.Lock()  # Transformers patches torch.nn.init while it builds a model.


def gpt2(n_layer=1):
    with _building:
        import transformers

        config = transformers.GPT2Config(
            n_layer=n_layer,
            n_embd=8,
            n_head=2,
            n_positions=4,
            vocab_size=6,
            bos_token_id=0,
            eos_token_id=0,
        )
        return transformers.GPT2LMHeadModel(config)


@scene("README.md", "instep.loader", PROCESSES)
def readme():
    before = instep.metrics()["compilations"]
    names = yield {}
    assert names["loss"].item() < 0.1
    assert instep.metrics()["compilations"] - before <= 3


@scene("parallelism.md", "forward_backward", PROCESSES)
def any_layout():
    def new_model():
        torch.manual_seed(0)
        return gpt2(n_layer=2).eval()

    ids = torch.arange(16).view(4, 4) % 6
    batches = [{"input_ids": ids, "labels": ids}]
    names = yield {"model": new_model(), "batches": batches}
    assert_close(names["loss"].cpu(), new_model()(**batches[0]).loss.detach())


_started = {}


@scene("getting-started.md", "def make_model", PROCESSES)
def one_device():
    _started.update((yield {}))
    assert _started["loss"].item() < 0.3


@scene("getting-started.md", "instep.parallelize", PROCESSES)
def several_replicas():
    names = yield _started
    assert names["loss"].item() < 0.3
    plain = names["make_model"]()
    instep.load("run", model=plain)
    assert_close(plain.state_dict(), instep.full_state_dict(names["model"]))


@scene("replicas.md", "instep.launch", ALONE)
def launching():
    names = yield {}
    assert names["work"](5).tolist() == [5, 5]


@scene("collectives.md", "group=group")
def groups():
    names = yield {"x": own(torch.arange(4.0))}
    assert names["total"].item() == (2, 4)[instep.ordinal() % 2]


@scene("collectives.md", "all_gather(texts)")
def gathered_features():
    images, texts = randn(8, 3), randn(8, 3, seed=1).requires_grad_()
    F.cross_entropy(images @ texts.T, torch.arange(8)).backward()
    names = yield {"images": own(images), "texts": own(texts.detach()).requires_grad_()}
    assert_close(names["texts"].grad.cpu() / 4, own(texts.grad).cpu())


@scene("parallelism.md", "instep.parallelize")
def data_parallelism():
    names = yield {"model": nn.Linear(4, 3)}
    instep.assert_replicas_equal(names["model"])


@scene("parallelism.md", "labels != -100")
def uneven_batches():
    logits, labels = randn(8, 3), torch.tensor([0, 1, 2, -100, -100, -100, 1, 1])
    names = yield {"logits": own(logits), "labels": own(labels)}
    assert_close(names["loss"].cpu(), F.cross_entropy(logits, labels))


class Loss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


@scene("parallelism.md", "no_sync")
def accumulation():
    batches, plain = randn(3, 8, 4), Loss(linear())
    model = instep.parallelize(Loss(linear()), everyone())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    yield {"model": model, "optimizer": optimizer, "micro_batches": [own(x) for x in batches]}
    sum(map(plain, batches)).backward()
    assert_close(model[0].weight.cpu(), plain[0].weight - 0.1 * plain[0].weight.grad)


@scene("data.md", "test_set")
def evaluation():
    x, labels, mesh = randn(10, 4), torch.arange(10) % 3, everyone()
    model = instep.parallelize(linear(), mesh)
    names = yield {"model": model, "mesh": mesh, "test_set": list(zip(x, labels, strict=True))}
    assert_close(names["loss"], F.cross_entropy(linear()(x), labels).item(), rtol=1e-5, atol=0)


@scene("sharded-state.md", "instep.parallelize")
def sharded_state():
    names = yield {"model": nn.Linear(4, 8)}
    assert names["optimizer"].param_groups[0]["params"][0].to_local().shape == (2, 4)


@scene("tensor-parallelism.md", "data_loader")
def tensor_parallelism():
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(4, 4) % 6]
    model = gpt2()
    yield {"model": model, "data_loader": DataLoader(rows, batch_size=2)}
    assert model.transformer.h[0].mlp.c_fc.weight.to_local().shape == (8, 16)
    assert model.transformer.ln_f.bias.any()


@scene("tensor-parallelism.md", "plan = {")
def plans():
    def parts(**modules):
        return nn.Sequential(OrderedDict(modules))

    block = parts(
        qkv=nn.Linear(4, 12), out=nn.Linear(4, 4), up=nn.Linear(4, 8), down=nn.Linear(8, 4)
    )
    model = parts(tokens=nn.Embedding(8, 4), blocks=nn.ModuleList([block]), head=nn.Linear(4, 8))
    names = yield {}
    instep.parallelize(model, instep.Mesh(tensor=4), plan=names["plan"])
    assert [layer.weight.to_local().shape for layer in block] == [(3, 4), (4, 1), (2, 4), (4, 2)]


@scene("tensor-parallelism.md", "peft", PROCESSES)
def lora():
    import peft

    config = peft.LoraConfig(r=2, fan_in_fan_out=True)
    yield {"peft": peft, "base": gpt2(), "config": config, "mesh": instep.Mesh(tensor=2)}
    instep.barrier()
    adapted = peft.PeftModel.from_pretrained(gpt2(), "adapter", torch_device="cpu")
    assert adapted.transformer.h[0].attn.c_attn.lora_B.default.weight.shape == (24, 2)


@scene("checkpoints.md", "instep.preempted")
def resuming():
    model = instep.parallelize(linear(), everyone())
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    batches = instep.loader(DataLoader(randn(12, 4)), everyone())
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    instep.save("run", **state, loader=batches, step=498)
    names = yield {**state, "batches": batches}
    assert (names["step"], instep.load("run")["step"]) == (501, 500)


@scene("checkpoints.md", "save_pretrained", PROCESSES)
def to_plain_pytorch():
    torch.manual_seed(0)
    plain = gpt2()
    yield {"model": instep.parallelize(copy.deepcopy(plain), everyone(), shard="parameters")}
    instep.barrier()
    assert_close(type(plain).from_pretrained("out").state_dict(), plain.state_dict())


@scene("checkpoints.md", '"meta"', PROCESSES)
def from_plain_pytorch():
    import transformers

    torch.manual_seed(0)
    saved = gpt2()
    if instep.ordinal() == 0:
        saved.save_pretrained("path/to/model")
    instep.barrier()
    names = yield {"transformers": transformers, "config": saved.config, "mesh": everyone()}
    assert_close(instep.full_state_dict(names["model"]), saved.state_dict())


@scene("step-functions.md", 'backend="instep"', ALONE)
def blocks_of_ops():
    model = linear().to(instep.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [(randn(3, 4), torch.arange(3))] * 8
    before = instep.metrics()["replays"]
    yield {"model": model, "optimizer": optimizer, "batches": batches}
    assert instep.metrics()["replays"] - before >= 12


@scene("data.md", "batch_size=4")
def loaders():
    names = yield {"dataset": torch.arange(32), "mesh": everyone()}
    seen = instep.all_gather(torch.cat(list(names["batches"])))
    assert sorted(seen.tolist()) == [*range(32)]


@scene("slow-steps.md", "torch.profiler", ALONE)
def profiler():
    x = own(randn(4))
    yield {"train_step": lambda: x.mul_(2)}
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "instep::execute" in {event["name"] for event in events}


@scene("pytorch-distributed.md", "fully_shard", PROCESSES)
def pytorchs_own_fsdp():
    names = yield {}
    assert names["model"][0].weight.to_local().shape == (4, 8)
    assert names["model"][1].bias.grad.full_tensor().item() == 1


@scene("fairscale.md", "initialize_model_parallel", PROCESSES)
def fairscale():
    state = {"weight": randn(1024, 512, seed=instep.ordinal()), "bias": randn(1024)}
    torch.save(state, f"rank-{instep.ordinal()}.pth")
    names = yield {}
    assert_close(names["layer"].state_dict(), state, check_device=False)
    names["initialize"].destroy_model_parallel()


@scene("lightning.md", "InstepStrategy", PROCESSES)
def lightning_trainer():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.loss = Loss(linear())

        def training_step(self, x):
            self.trainer.should_stop = True
            return self.loss(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, x = Model(), randn(8, 4)
    plain = copy.deepcopy(model.loss)
    yield {"lightning": lightning, "model": model, "loader": DataLoader(x, batch_size=4)}
    plain(x).backward()
    assert_close(model.loss[0].weight, plain[0].weight - 0.1 * plain[0].weight.grad)


@scene("spmd-checkpoints.md", "CheckpointManager(", PROCESSES)
def checkpoint_manager():
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager, prime_optimizer

    def start():
        model = instep.parallelize(linear(), everyone(), shard="parameters")
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.5)}

    saved = start()
    prime_optimizer(saved["optimizer"])  # Its decay changes the weights.
    with torch.no_grad():
        saved["model"].bias += 1
    CheckpointManager("run", 1).save(499, saved)
    names = yield start() | {"batches": [None]}
    assert names["manager"].all_steps() == [499, 500]
    assert_close(*(instep.full_state_dict(each["model"]) for each in (names, saved)))


@scene("spmd-checkpoints.md", "SPMDSavePlanner()", PROCESSES)
def planners():
    names = yield {"model": linear().to("xla")}
    assert_close(names["model"].cpu().state_dict(), linear().state_dict())


@scene("trainers.md", "Trainer", PROCESSES)
def transformers_trainer():
    import transformers

    args = transformers.TrainingArguments("trainer", max_steps=1, save_strategy="no")
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    names = yield {"transformers": transformers, "model": gpt2(), "args": args, "data": data}
    trained = instep.full_state_dict(names["model"])
    assert_close(type(names["model"]).from_pretrained("out").state_dict(), trained)


@scene("spmd.md", "use_spmd", SPMD)
def marks():
    names = yield {}
    marked = names["xs"].wrap_if_sharded(
        names["optimizer"].state[names["model"][0].weight]["exp_avg"]
    )
    assert marked.local_shards[0].data.shape == (32, 16)


@scene("spmd.md", "SpmdFullyShardedDataParallel(", SPMD)
def fsdp_v2():
    import torch_xla.distributed.spmd as xs

    x = randn(8, 4)
    names = yield {"xs": xs, "model": nn.Sequential(linear()), "loader": [x]}
    [batch] = names["batches"]
    assert_close(names["model"](batch).cpu(), linear()(x))


if __name__ == "__main__":
    for block in blocks():
        if block.scene[0] == PROCESSES:
            block.run()
            os.write(1, f"\nran {block}\n".encode())
