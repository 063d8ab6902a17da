"""InstepStrategy, started with plain python. It launches its own replicas, and is run in some."""

import pickle

import decoders
import lightning
import torch
import torchmetrics
from common import (
    PLAN,
    Net,
    adam,
    batches,
    error_of,
    folder,
    is_split,
    loss_of,
    record,
    samples,
    sgd,
    weights_of,
)
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    StochasticWeightAveraging,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning_models import Classifier, Contrastive, fabric_loop, trainer
from torch.utils.data import DataLoader, IterableDataset

import instep
from instep._launch import spawning
from instep.lightning import InstepStrategy


def fitted(model, strategy=None, **options):
    trainer("run", strategy=strategy or InstepStrategy(), **options).fit(model)
    return weights_of(model.net)


class Scored(Classifier):
    def __init__(self, *args):
        super().__init__(*args)
        self.seen = torchmetrics.SumMetric(nan_strategy="disable")

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.seen.update(len(batch[0]))
        self.log("seen", self.seen)


def launched():
    """Data 2 x tensor 2, with sharded parameters."""
    model, keep = Scored(adam), ModelCheckpoint(monitor="score")
    fitter = trainer(
        "launched",
        strategy=InstepStrategy(tensor_parallel=2, shard="parameters", plan=PLAN),
        devices=4,
        limit_val_batches=1.0,
        gradient_clip_val=0.2,
        enable_checkpointing=True,
        callbacks=[keep],
        logger=CSVLogger(folder() / "launched"),
    )
    fitter.fit(model)
    fitter.save_checkpoint(folder() / "by-the-caller.ckpt")
    resumed = Classifier(adam)
    options = {"devices": 2, "max_epochs": 2, "gradient_clip_val": 0.2}
    resumer = trainer("resumed", strategy=InstepStrategy(shard="optimizer"), **options)
    resumer.fit(resumed, ckpt_path=keep.best_model_path)
    return {
        "weights": weights_of(model.net),
        "log_dirs": [fitter.log_dir, fitter.logger.log_dir],
        "best": keep.best_model_path,
        "metrics": {name: float(value) for name, value in fitter.callback_metrics.items()},
        "resumed": weights_of(resumed.net),
        "steps": resumer.global_step,
        "again": error_of(lambda: resumer.fit(resumed)),
        "predictions": torch.cat(resumer.predict(resumed)),
    }


def made_in_setup():
    class Late(Classifier):
        def __init__(self):
            super().__init__()
            del self.net

        def setup(self, stage):
            self.net = Net()

    return fitted(Late(), devices=2)


def launched_fabric():
    def run(fabric):
        model, optimizer = fabric_loop(fabric)
        fabric.save(folder() / "fabric.ckpt", {"model": model, "optimizer": optimizer})
        model = Net(seed=1)
        model, optimizer = fabric.setup(model, sgd(model.parameters()))
        fabric.load(folder() / "fabric.ckpt", {"model": model, "optimizer": optimizer})
        for index, batch in enumerate(batches()):
            own = fabric.to_device([part.chunk(2)[fabric.global_rank] for part in batch])
            with fabric.no_backward_sync(model, enabled=index < 3):
                fabric.backward(loss_of(model, own) / 4)
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        return instep.full_state_dict(model.module)

    return lightning.Fabric(strategy=InstepStrategy(shard="optimizer"), devices=2).launch(run)


def refusals():
    return [
        error_of(lambda: trainer("no", strategy=InstepStrategy(tensor_parallel=2), devices=3)),
        error_of(lambda: trainer("no", strategy=InstepStrategy(), devices=[0, 1])),
        error_of(lambda: InstepStrategy(shard="all")),
        error_of(lambda: InstepStrategy(plan="gpt2")),
        error_of(lambda: InstepStrategy(sequence_parallel=True)),
    ]


def failure():
    class Failing(Classifier):
        def training_step(self, batch, index):
            if self.global_rank == 1:
                raise KeyError("a bad batch")
            return super().training_step(batch, index)

    return error_of(lambda: fitted(Failing(), devices=2))


def reduced_before_hooks():
    class Watched(Classifier):
        def on_before_optimizer_step(self, optimizer):
            self.gradient = self.net.up.bias.grad.clone()

    model = Watched()
    fitted(model, max_steps=1, gradient_clip_val=0.01)
    return model.gradient.cpu()


def accumulated():
    counts = [instep.metrics()["collectives"]]
    for micro_batches in 1, 2:
        weights = fitted(Classifier(), accumulate_grad_batches=micro_batches, gradient_clip_val=0.2)
        counts.append(instep.metrics()["collectives"])
    return weights, counts[1] - counts[0], counts[2] - counts[1]


def gathered():
    return fitted(Contrastive())


def manual():
    class Manual(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(loss_of(self.net, batch))
            self.clip_gradients(optimizer, 0.2, "norm")
            optimizer.step()

    return fitted(Manual())


def beside_one_device(make, callback=None, **options):
    """The weights in each sharded layout, and those of Lightning on the CPU."""

    def weights(loaders, **where):
        model = make(loaders=loaders)
        trainer("beside", callbacks=callback and callback(), **options, **where).fit(model)
        return weights_of(model)

    found = [
        weights(2, strategy=InstepStrategy(shard=kind)) for kind in ("optimizer", "parameters")
    ]
    found.append(weights(1, strategy=InstepStrategy(2, plan=PLAN)))
    return found, weights(1, accelerator="cpu", devices=1)


def adversarial():
    class GAN(Classifier):
        def __init__(self, loaders):
            super().__init__(loaders=loaders)
            self.automatic_optimization = False
            self.critic = Net(seed=1)

        def configure_optimizers(self):
            return sgd(self.net.parameters()), sgd(self.critic.parameters())

        def training_step(self, batch, index):
            def score(x):
                return self.critic(torch.nn.functional.pad(x, (0, 1))).sigmoid().mean()

            losses = (
                lambda: -score(self.net(batch[0])),
                lambda: score(self.net(batch[0]).detach()) - score(batch[0][:, :3]),
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(loss())
                    optimizer.step()

    return beside_one_device(GAN)


def averaged():
    return beside_one_device(Classifier, WeightAveraging, limit_val_batches=1, max_epochs=2)


def averaged_stochastically():
    def callback():
        return StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1, device=None)

    return beside_one_device(Classifier, callback, max_epochs=3)


def skipped():
    class Skipping(Classifier):
        def training_step(self, batch, index):
            if index == 1 or (index, self.global_rank) == (2, 1):
                return None
            return super().training_step(batch, index)

    return fitted(Skipping())


def skipped_when_sharded():
    class Skipping(Classifier):
        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
    return fitted(Skipping(), InstepStrategy(shard="optimizer"), **options)


class Typed(Classifier):
    def training_step(self, batch, index):
        self.computed_in = self.net(batch[0]).dtype
        return super().training_step(batch, index)


def bf16_mixed():
    model = Typed()
    return fitted(model, precision="bf16-mixed"), model.computed_in


def f16_mixed():
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    found = []
    for options in (
        {"precision": "16-mixed"},
        {"plugins": MixedPrecision("16-mixed", "cpu", scaler)},
    ):
        model = Typed()
        weights = fitted(model, **options)
        found.append((weights, model.computed_in, model.trainer.scaler.get_scale()))
    return found


def bf16_true():
    model = Typed()
    return fitted(model, precision="bf16-true"), model.computed_in


def by_sequence():
    """A batch's rows stand for tokens."""
    model, seen = Classifier(loaders=1), set()
    model.net.down.register_forward_hook(lambda _, __, y: seen.add(is_split(y)))
    strategy = InstepStrategy(2, plan={**PLAN, "net": "block"}, sequence_parallel=True)
    return fitted(model, strategy), seen


def in_fabric(strategy, **options):
    fabric, model, outputs = lightning.Fabric(strategy=strategy, **options), Net(), set()
    model.up.register_forward_hook(lambda _, __, y: outputs.add((is_split(y), y.dtype)))
    fabric.launch()
    fabric_loop(fabric, model)
    return instep.full_state_dict(model), outputs


def fabric_by_tensor():
    return in_fabric(InstepStrategy(tensor_parallel=2, plan=PLAN))


def fabric_mixed():
    return in_fabric(InstepStrategy(), precision="bf16-mixed")


def uneven_predictions():
    predictor = trainer("uneven", strategy=InstepStrategy(shard="parameters"))
    return predictor.predict(Classifier(), DataLoader(samples(5), 2))


def metrics_alone():
    class Pickling(Scored):
        def on_validation_end(self):
            pickle.dumps(self.seen)

    def seen(count, **options):
        judge = trainer("folds", strategy=InstepStrategy(), limit_val_batches=1.0, **options)
        return judge.validate(model, DataLoader(samples(count), 4), verbose=False)[0]["seen"]

    model, k = Pickling(), instep.ordinal()
    return seen(5), seen(4 + 4 * k, devices=[k]), b"instep" in pickle.dumps(model.seen), seen(8)


def lent_twice():
    """One model goes through a tensor-parallel fit, and then through other layouts."""
    model = Classifier(loaders=1)
    fitter = trainer("twice", strategy=InstepStrategy(tensor_parallel=2, plan=PLAN))
    fitter.fit(model)
    fitter.save_checkpoint(folder() / "after.ckpt")
    with torch.no_grad():
        on_cpu = model.net(samples()[:][0])
    tested = trainer("twice", strategy=InstepStrategy()).test(model, verbose=False)
    return weights_of(model.net), on_cpu, tested, error_of(lambda: fitter.fit(model))


def alone():
    before, k = instep.metrics()["collectives"], instep.ordinal()
    weights = fitted(Classifier(loaders=1), devices=[k], max_steps=2 + k)
    return weights, instep.metrics()["collectives"] - before


def compilations():
    class Logging(Classifier):
        def __init__(self):
            super().__init__(adam)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.counts = []

        def training_step(self, batch, index):
            self.accuracy(self.net(batch[0]), batch[1])
            self.log("accuracy", self.accuracy, prog_bar=True)
            loss = super().training_step(batch, index)
            self.log("mean", loss, on_step=True, on_epoch=True, sync_dist=True)
            return loss

        def on_train_batch_end(self, *_):
            self.log("norm", self.net.up.weight.norm())

        def on_train_batch_start(self, *_):
            self.counts.append(instep.metrics()["compilations"])

        def train_dataloader(self):
            return DataLoader(samples(51 * 2 * self.batch_size), self.batch_size)

    counts = {}
    for rate in 1, 7, 20:
        model = Logging()
        model.batch_size = rate + 1  # So that no run finds another's programs.
        shown = {"enable_progress_bar": True, "callbacks": [TQDMProgressBar(refresh_rate=rate)]}
        fitted(model, **shown, logger=CSVLogger(folder()), log_every_n_steps=rate)
        counts[rate] = model.counts
    return counts


def shuffled():
    def weights(**options):
        model = Classifier(loaders=2 if "strategy" in options else 1)
        torch.manual_seed(1)
        data = DataLoader(samples(), model.batch_size, shuffle=True)
        trainer("shuffled", max_epochs=2, **options).fit(model, data)
        return weights_of(model.net)

    return weights(strategy=InstepStrategy()), weights(accelerator="cpu", devices=1)


class Noting(Classifier):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, index):
        self.seen += batch.tolist()
        return self.net(torch.ones(1, 4, device=self.device)).sum()

    predict_step = training_step


def seen_by(data, strategy=None, ckpt_path=None, **options):
    model = Noting()
    fitter = trainer("seen", strategy=strategy or InstepStrategy(), **options)
    fitter.fit(model, data, ckpt_path=ckpt_path)
    fitter.save_checkpoint(folder() / "seen.ckpt")
    return model.seen


def covered():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(11))

    return {
        "stream": seen_by(DataLoader(Stream(), 2)),
        "list": seen_by(iter(torch.arange(11).split(4))),
        "sampler": seen_by(DataLoader(range(11), 2, sampler=range(instep.ordinal(), 11, 2))),
    }


def peers_batches():
    def strategy():
        return InstepStrategy(tensor_parallel=2, plan=PLAN)

    torch.manual_seed(instep.ordinal())
    data, predicting = DataLoader(range(6), 2, collate_fn=lambda _: torch.rand(1)), Noting()
    trainer("peers", strategy=strategy()).predict(predicting, data)
    fabric = lightning.Fabric(strategy=strategy())
    fabric.launch()
    return (
        seen_by(data, strategy()),
        predicting.seen,
        [float(x) for x in fabric.setup_dataloaders(data)],
    )


def left_alone():
    data, fabric = DataLoader(range(11), 2), lightning.Fabric(strategy=InstepStrategy())
    fabric.launch()
    own = fabric.setup_dataloaders(data, use_distributed_sampler=False)
    return [seen_by(data, use_distributed_sampler=False), [i for x in own for i in x.tolist()]]


def stateful():
    class Resumable(DataLoader):
        start = given = 0

        def __iter__(self):
            for self.given, batch in enumerate(super().__iter__(), 1):
                if self.given > self.start:
                    yield batch

        def state_dict(self):
            return {"given": self.given}

        def load_state_dict(self, state):
            self.start = state["given"]

    keep = ModelCheckpoint(folder() / "stateful", every_n_train_steps=3)
    before = seen_by(
        Resumable(range(64), 2), max_steps=3, enable_checkpointing=True, callbacks=[keep]
    )
    return before + seen_by(Resumable(range(64), 2), ckpt_path=keep.best_model_path)


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.net = False, decoders.build("mixtral")

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        instep.forward_backward(self.net, batch, 2)
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()

    def validation_step(self, batch):
        self.log("logits", self.net(**batch).logits.mean(), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return decoders.sgd(self)


def along_other_axes():
    found = {}
    for axis in "pipeline", "context", "expert":
        rows = [
            dict(zip(whole, row, strict=True))
            for whole in map(decoders.batch, range(2))
            for row in zip(*whole.values(), strict=True)
        ]
        model, data = Language(), DataLoader(rows, decoders.ROWS // (2 if axis == "expert" else 1))
        strategy = InstepStrategy(**{f"{axis}_parallel": 2})
        fitter = trainer("run", strategy=strategy, limit_val_batches=1.0)
        fitter.fit(model, data, data)
        found[axis] = weights_of(model.net), fitter.callback_metrics["logits"].item()
    fabric = lightning.Fabric(strategy=InstepStrategy(pipeline_parallel=2))
    fabric.launch()
    model = fabric.setup(decoders.build("mixtral"))
    optimizer = fabric.setup_optimizers(decoders.sgd(model))
    decoders.on_mesh(model, optimizer, instep.Mesh(pipeline=2), map(decoders.batch, range(2)))
    found["fabric"] = instep.full_state_dict(model.module)
    automatic = InstepStrategy(pipeline_parallel=2)
    return found, error_of(lambda: fitted(Classifier(), automatic))


def in_replica():
    cases = reduced_before_hooks, accumulated, gathered, manual, skipped, skipped_when_sharded
    cases += bf16_mixed, f16_mixed, bf16_true, by_sequence, fabric_by_tensor, fabric_mixed
    cases += uneven_predictions, metrics_alone, lent_twice, alone, compilations
    cases += adversarial, averaged, averaged_stochastically
    cases += shuffled, covered, peers_batches, left_alone, stateful, along_other_axes
    record(cases, instep.ordinal())


if __name__ == "__main__":
    record([launched, made_in_setup, launched_fabric, refusals, failure], "parent")
    spawning.spawn(
        in_replica, 2, "fork"
    )  # As instep.launch, without importing Lightning twice more.
