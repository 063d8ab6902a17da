"""Programs drawn from people's habits, each with a save and a resume. For 4 replicas."""

import copy
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from common import PLAN, Net, adam, folder, record, samples, sgd
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import instep

SEEDS = range(48)
BATCH = 8
LAYOUTS = [(4, 1, None), (2, 2, None), (1, 4, None), (4, 1, "optimizer"), (2, 2, "parameters")]


class Stream(IterableDataset):
    def __init__(self, data, shuffles=False):
        self.data, self.shuffles = data, shuffles

    def __iter__(self):
        order = list(range(len(self.data)))
        if self.shuffles:
            random.shuffle(order)
        return (self.data[i] for i in order)


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def own(data, rank, size):
    return Subset(data, range(rank, len(data), size))


# Each is given the data, a batch's size, its data rank and their number.
LOADERS = {
    "shuffled": lambda data, batch, *_: DataLoader(data, batch, shuffle=True),
    "workers": lambda data, batch, *_: DataLoader(data, batch, shuffle=True, num_workers=1),
    "subclass": lambda data, batch, *_: Doubling(data, batch, shuffle=True),
    "list": lambda data, batch, *_: list(DataLoader(data, batch)),
    "stream": lambda data, batch, *_: DataLoader(Stream(data, shuffles=True), batch),
    "split stream": lambda data, batch, *place: DataLoader(Stream(own(data, *place)), batch),
    "split dataset": lambda data, batch, *place: DataLoader(own(data, *place), batch),
    "split sampler": lambda data, batch, rank, size: DataLoader(
        data, batch, sampler=range(rank, len(data), size)
    ),
    "distributed sampler": lambda data, batch, rank, size: DataLoader(
        data, batch, sampler=DistributedSampler(data, size, rank)
    ),
}


@dataclass
class Program:
    loader: str
    layouts: list
    count: int
    optimizer: str
    saved_after: int
    by_hand: bool
    copied: bool
    temperature: bool
    clipped: bool
    buffer: str | None
    own_seeds: bool

    @staticmethod
    def drawn(seed):
        draw = random.Random(seed)
        first = draw.choice(LAYOUTS)
        return Program(
            loader=list(LOADERS)[seed % len(LOADERS)],
            layouts=[first, draw.choice([first] * 3 + [draw.choice(LAYOUTS)])],
            count=draw.choice([24, 28]),
            optimizer=draw.choice(["sgd", "adam"]),
            saved_after=draw.randint(1, 5),
            by_hand=draw.random() < 0.4,
            copied=draw.random() < 0.2,
            temperature=draw.random() < 0.5,
            clipped=draw.random() < 0.5,
            buffer=draw.choice([None, "mean"] * 8 + ["largest"]),
            own_seeds=draw.random() < 0.5,
        )

    def excuses(self):
        """The words of each error that it may end with."""
        (data, _, shard), (later_data, _, later_shard) = self.layouts
        is_dealt = self.loader in ("shuffled", "workers")
        return {
            "cannot be copied": self.copied and (shard or later_shard),
            "the buffer center differs": self.buffer == "largest" and max(data, later_data) > 1,
            "resumes only on as many": data != later_data and not is_dealt,
        }


class Model(Net):
    def __init__(self, buffer, seed):
        super().__init__(seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 3)
        self.buffer = buffer
        self.register_buffer("center", torch.zeros(4))

    def forward(self, x):
        y = super().forward(x - self.center)
        if self.buffer:
            self.center.lerp_(x.mean(0) if self.buffer == "mean" else x.amax(0), 0.2)
        return y


class Run:
    """Without a layout, it is plain PyTorch on the CPU."""

    def __init__(self, program, layout=None):
        data, tensor, shard = layout or (1, 1, None)
        seed = instep.ordinal() if layout and program.own_seeds else 0
        torch.manual_seed(seed)
        random.seed(seed)
        self.program, self.epoch = program, 0
        self.model, self.extras = Model(program.buffer, seed), nn.ParameterList()
        if program.temperature:
            self.extras.append(torch.tensor(1.0 + seed))
        mesh = layout and instep.Mesh(data=data, tensor=tensor)
        place = (mesh["data"].rank, data) if layout else (0, 1)
        self.loader = LOADERS[program.loader](samples(program.count), BATCH // data, *place)
        if layout:
            instep.parallelize(self.model, mesh, PLAN if tensor > 1 else None, shard)
            self.loader = instep.loader(self.loader, mesh)
            self.extras.to(instep.device())
        if program.copied:
            self.model = copy.deepcopy(self.model)
        self.parameters = [*self.model.parameters(), *self.extras]
        self.optimizer = {"sgd": sgd, "adam": adam}[program.optimizer](self.parameters)

    def state(self):
        return {name: getattr(self, name) for name in ("model", "extras", "optimizer", "loader")}

    def train(self, steps=-1):
        """To the end of the second epoch, or for that many steps."""
        for self.epoch in range(self.epoch, 2):  # noqa: B020
            for x, labels in self.loader:
                self.step(x, labels)
                if (steps := steps - 1) == 0:
                    return self
        return self

    def step(self, x, labels):
        scores = self.model(x)
        loss = F.cross_entropy(scores * self.extras[0] if self.extras else scores, labels)
        if self.program.by_hand:
            grads = torch.autograd.grad(loss, self.parameters)
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter.grad = grad
        else:
            loss.backward()
        if self.program.clipped:
            nn.utils.clip_grad_norm_(self.parameters, 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return instep.full_state_dict(self.model) | instep.full_state_dict(self.extras)


def outcome_of(seed):
    program, path = Program.drawn(seed), folder() / f"run-{seed}"
    try:
        first = Run(program, program.layouts[0]).train(program.saved_after)
        instep.save(path, **first.state(), epoch=first.epoch)
        second = Run(program, program.layouts[1])
        second.epoch = instep.load(path, **second.state())["epoch"]
        return second.train().weights()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)


def outcomes():
    return [outcome_of(seed) for seed in SEEDS]


if __name__ == "__main__":
    record([outcomes], instep.ordinal())
