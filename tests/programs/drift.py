"""Habits under which replicas would drift apart. For `instep run --replicas 2`."""

import copy
import io
from unittest import mock

import torch
import torch.nn.functional as F
from common import PLAN, Net, batches, error_of, folder, loss_of, record, samples, sgd, weights_of
from torch import nn

import instep


class Centered(Net):
    """It keeps a statistic of its inputs."""

    def __init__(self, update, persistent=True):
        super().__init__()
        self.update = update
        self.register_buffer("center", torch.zeros(4), persistent)
        self.norm = nn.InstanceNorm1d(2, track_running_stats=True)

    def forward(self, x):
        y = super().forward(x - self.center + self.norm(x.view(-1, 2, 2)).flatten(1))
        with torch.no_grad():
            self.update(self, x)
        return y


def by_grad(model, batch, parameters):
    for parameter, grad in zip(
        parameters, torch.autograd.grad(loss_of(model, batch), parameters), strict=True
    ):
        parameter.grad = grad


def added_by_hand(model, batch, parameters):
    loss_of(model, batch).backward()
    extra = torch.autograd.grad(model(batch[0]).square().mean(), parameters)
    for parameter, grad in zip(parameters, extra, strict=True):
        parameter.grad.add_(grad)


def by_backward(model, batch, _parameters):
    loss_of(model, batch).backward()


def through_pickle(model):
    with io.BytesIO() as file:
        torch.save(model, file)
        file.seek(0)
        return torch.load(file, weights_only=False)


def update_and_log(module, x):
    module.center.lerp_(x.mean(0), 0.1)
    if x.is_xla and instep.ordinal() == 0:
        (module.center / module.center.norm()).max().item()


def update_a_part(module, x):
    module.center[:2] = x[:, :2].mean(0)


def replace_center(module, x):
    module.center = 0.9 * module.center + 0.1 * x.mean(0)


# What each does that the plain loop does not.
HABITS = {
    "gradients set by hand": {"gradients": by_grad},
    "gradients set by hand and clipped": {"gradients": by_grad, "clip": nn.utils.clip_grad_norm_},
    "gradients set by hand and clamped": {"gradients": by_grad, "clip": nn.utils.clip_grad_value_},
    "gradients added by hand": {"gradients": added_by_hand},
    "a deep copy": {"copied": copy.deepcopy},
    "a pickled copy": {"copied": through_pickle},
    "a copy of a copy": {"copied": lambda model: copy.deepcopy(through_pickle(model))},
    "a copy of each layer": {
        "copied": lambda net: nn.Sequential(copy.deepcopy(net.up), copy.deepcopy(net.down))
    },
    "a temperature": {"temperature": "xla", "clip": nn.utils.clip_grad_norm_},
    "a temperature on the CPU": {"temperature": "cpu"},
    "a moving average": {"model": lambda: Centered(lambda m, x: m.center.lerp_(x.mean(0), 0.1))},
    "a head with a batch norm": {"head": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Tanh())},
    "a head with a plain batch norm": {
        "head": lambda: nn.Sequential(nn.PReLU(), nn.BatchNorm1d(3, affine=False))
    },
    "a moving average that one replica logs": {"model": lambda: Centered(update_and_log)},
    "a mean in a part of a buffer": {"model": lambda: Centered(update_a_part)},
    "a moving average that is replaced": {"model": lambda: Centered(replace_center)},
}


def train(habit, spread=None, own=lambda batch: batch):
    """Without `spread`, on one CPU device."""
    model = habit.get("model", Net)()
    model = habit.get("copied", lambda x: x)(spread(model) if spread else model)
    parameters, call = list(model.parameters()), model
    if device := habit.get("temperature"):
        start = 1.0 + (instep.ordinal() if spread else 0)
        parameters.append(scale := nn.Parameter(torch.tensor(start, device=spread and device)))

        def call(x):
            return model(x) * scale

    head = habit.get("head", nn.Identity)().to(spread and "xla")
    if "head" in habit:
        parameters, call = [*parameters, *head.parameters()], lambda x: head(model(x))
    optimizer = sgd(parameters)
    for batch in batches():
        habit.get("gradients", by_backward)(call, own(batch), parameters)
        if clip := habit.get("clip"):
            clip(parameters, 0.05)
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model) | weights_of(head) | {"last": parameters[-1].detach().cpu()}


def parallel(model, **options):
    return instep.parallelize(model, instep.Mesh(data=2), **options)


def own_half(batch):
    return [part.chunk(2)[instep.ordinal()].to("xla") for part in batch]


def habits():
    return {name: train(habit, parallel, own_half) for name, habit in HABITS.items()}


def temperature_beside_shards():
    habit = HABITS["a temperature"] | {"gradients": by_grad}
    return train(habit, lambda model: parallel(model, shard="parameters"), own_half)["last"]


def steps(model, optimizers=None, count=4, between=lambda _: None):
    optimizers = optimizers or [sgd(model.parameters())]
    for step, batch in zip(range(count), batches(3), strict=False):
        between(step)
        loss_of(model, own_half(batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def initialized_again():
    model = parallel(Net())
    before = weights_of(model)
    model.up.reset_parameters()
    nn.init.orthogonal_(model.down.weight)
    model.down.bias.data.normal_()
    nn.init.trunc_normal_(model.up.weight, a=-0.5, b=0.5)  # Most numbers are drawn again.
    return before, weights_of(model), F.dropout(torch.ones(64, device="xla")).cpu()


def noise_in_gradients():
    model = parallel(nn.Linear(64, 64, bias=False))
    model.load_state_dict({"weight": torch.zeros(64, 64)})  # As a resume does.

    def step(factor):
        model(torch.randn(2, 64, device="xla")).mean().backward()
        model.weight.grad += factor * model.weight.data + 100 * torch.randn_like(model.weight)
        torch.optim.SGD(model.parameters(), 1.0).step()
        return weights_of(model)["weight"]

    return step(0.1), error_of(lambda: step(torch.rand(64).to("xla")))


def seeded_again():
    model = nn.Sequential(nn.Dropout(), Net(), nn.Dropout())
    instep.parallelize(model, instep.Mesh(tensor=2), PLAN)
    x = torch.ones(16, 4, device="xla")
    torch.manual_seed(5 + instep.ordinal())
    y = model(x).detach().cpu()
    torch.manual_seed(5 + instep.ordinal())
    return y, error_of(lambda: model(x + torch.randn_like(x)))


def costs():
    """Collectives in four steps of the plain loop, and of one that clips and scales."""
    counts = []
    for scales in False, True:
        model = parallel(Net())
        optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("xla", enabled=scales)
        before = instep.metrics()["collectives"]
        for batch in batches():
            scaler.scale(loss_of(model, own_half(batch))).backward()
            scaler.unscale_(optimizer)
            if scales:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        counts.append(instep.metrics()["collectives"] - before)
    return counts


def caught():
    def written(at):
        model = parallel(Net())

        def write(step):
            if step == at and instep.ordinal() == 1:
                model.down.bias.data[2] += 1e-6

        steps(model, count=9, between=write)

    def separate():
        model, scale = parallel(Net()), nn.Parameter(torch.ones((), device="xla"))
        steps(lambda x: model(x) * scale, [sgd(model.parameters()), sgd([scale])])

    def updated_by_hand():
        model = parallel(Net())
        data = torch.utils.data.DataLoader(list(zip(*next(batches()), strict=True)), 2)
        for batch in instep.loader(data, instep.Mesh(data=2)):
            (grad,) = torch.autograd.grad(loss_of(model, batch), model.up.bias)
            model.up.bias.data -= grad

    def on_a_frozen_backbone():
        backbone, head = parallel(Net()).requires_grad_(False), nn.Linear(3, 3).to("xla")
        steps(lambda x: head(backbone(x)), [sgd(head.parameters())])

    def mixed_apart():
        model = instep.parallelize(Net(), instep.Mesh(tensor=2), PLAN)
        x = next(batches())[0].to("xla")
        model(x.lerp(x.flip(0), 0.1 * instep.ordinal())).sum().backward()
        sgd(model.parameters()).step()

    def scheduled_apart():
        model = parallel(Net())
        optimizer = sgd(model.parameters())
        data = instep.loader(torch.utils.data.DataLoader(samples(12), 2), instep.Mesh(data=2))
        for step, batch in enumerate(data):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] /= 1 + (step == 2) * instep.ordinal()

    def unequal_under_torch_xla():
        import torch_xla.core.xla_model as xm

        model = Net(instep.ordinal()).to("xla")
        loss_of(model, own_half(next(batches()))).backward()
        xm.optimizer_step(sgd(model.parameters()))

    def buffer(update):
        return lambda: steps(parallel(Centered(update)))

    def used_after_its_update():
        model = parallel(Centered(lambda *_: None))
        steps(lambda x: model(x + model.center.lerp_(x.mean(0), 0.5)), [sgd(model.parameters())])

    def scaled_by_its_norm():
        model = parallel(Centered(lambda *_: None))

        def forward(x):
            return model(x / model.center.lerp_(x.mean(0), 0.5).norm())

        steps(forward, [sgd(model.parameters())])

    def exported():
        model = instep.parallelize(Net(), instep.Mesh(tensor=2), PLAN)
        model.down.bias.data += instep.ordinal()
        instep.full_state_dict(model)

    cases = {
        "used after its update": used_after_its_update,
        "scaled by its norm": scaled_by_its_norm,
        "exported": exported,
        "mean of variances": buffer(lambda m, x: m.center.lerp_(x.var(0).mean().expand(4), 0.5)),
        "mean of products": buffer(lambda m, x: m.center.lerp_((x.T @ x).mean(0), 0.5)),
        "written": lambda: written(0),
        "written later": lambda: written(5),
        "separate": separate,
        "updated by hand": updated_by_hand,
        "frozen backbone": on_a_frozen_backbone,
        "mixed apart": mixed_apart,
        "scheduled apart": scheduled_apart,
        "torch_xla": unequal_under_torch_xla,
        "sum": buffer(lambda module, x: module.center.add_(x.sum(0))),
        "variance": buffer(lambda m, x: m.center.copy_((x - x.mean(0)).square().mean(0))),
    }
    return {name: error_of(case) for name, case in cases.items()}


def against_a_frozen_model():
    model, latent = parallel(Net()).requires_grad_(False), torch.zeros(4, device="xla")
    steps(lambda x: model(x + latent), [sgd([latent.requires_grad_()])], 1 + 2 * instep.ordinal())


def free():
    """What each replica is meant to have of its own."""
    model = parallel(Centered(lambda module, x: module.center.add_(x.sum(0)), persistent=False))
    shift = torch.zeros(4, device="xla", requires_grad=True)
    steps(lambda x: model(x + shift), [sgd(model.parameters()), sgd([shift])])
    if instep.ordinal() == 0:
        alone = copy.deepcopy(model).cpu()
        loss_of(alone, next(batches())).backward()
    again = parallel(copy.deepcopy(model))
    steps(again)
    against_a_frozen_model()
    fold = Net(instep.ordinal()).to("xla")
    before = instep.metrics()["collectives"]
    steps(fold, count=2 + instep.ordinal())
    return shift.detach().cpu(), model.center.cpu(), instep.metrics()["collectives"] - before


def a_head_that_one_replica_also_holds_elsewhere():
    model, head = parallel(Net()), nn.Linear(3, 3).to("xla")
    others = [nn.Sequential(head, nn.BatchNorm1d(3).requires_grad_(False))][: instep.ordinal()]
    steps(lambda x: head(model(x)), [sgd([*model.parameters(), *head.parameters()])])
    return weights_of(head), len(others)


def unlike_processors():
    model = parallel(Net())

    def round_differently():
        model.up.bias.data *= 1 + 2e-7 * instep.ordinal()

    with mock.patch("torch.backends.cpu.get_cpu_capability", instep.ordinal):
        round_differently()
        steps(model, count=1)
        mended = weights_of(model)
        round_differently()
        instep.save(folder() / "unlike", model=model)
        model.up.bias.data += instep.ordinal()
        return mended, error_of(lambda: steps(model, count=1))


if __name__ == "__main__":
    cases = habits, temperature_beside_shards, initialized_again, noise_in_gradients, seeded_again
    cases += (a_head_that_one_replica_also_holds_elsewhere,)
    record([*cases, costs, free, unlike_processors, caught], instep.ordinal())
