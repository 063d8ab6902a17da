"""Lightning on accelerator="tpu", with no word of Instep. For `instep run --replicas 2`."""

import lightning
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
from common import adam, error_of, record, weights_of
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning_models import Classifier, Contrastive, fabric_loop, trainer

TPU = {"accelerator": "tpu", "devices": 2}


def fit_and_evaluate():
    model = Classifier(adam)
    # No epoch improves by this much, so the second is the last.
    stop = EarlyStopping("score", min_delta=10, patience=1)
    keep = ModelCheckpoint(monitor="score")
    options = {"limit_val_batches": 1.0, "enable_checkpointing": True, "callbacks": [stop, keep]}
    fitter = trainer("fit", **TPU, **options, max_epochs=5, gradient_clip_val=0.2)
    fitter.fit(model)
    resumed = Classifier(adam)
    resumer = trainer("resume", **TPU, max_epochs=3, gradient_clip_val=0.2)
    resumer.fit(resumed, ckpt_path=keep.best_model_path)
    return {
        "weights": weights_of(model.net),
        "resumed": weights_of(resumed.net),
        "again": error_of(lambda: fitter.fit(model)),
        "validated": fitter.validate(model, verbose=False),
        "tested": fitter.test(model, verbose=False),
    }


class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        share = lambda: (batch_indices[0], predictions)  # noqa: E731
        share.__name__ = "predictions"
        record([share], f"predictions-{trainer.global_rank}")


def predict():
    predictor = trainer("predict", **TPU, callbacks=[Writer("epoch")])
    predictor.predict(Classifier(), return_predictions=False)


def gathered():
    model = Contrastive()
    trainer("gathered", **TPU).fit(model)
    return weights_of(model.net)


def bf16():
    model = Classifier()
    fitter = trainer("bf16", **TPU, precision="bf16-true")
    fitter.fit(model)
    fitter.precision_plugin.teardown()  # Lightning unsets XLA_USE_BF16 only in the replicas.
    return weights_of(model.net)


def fabric():
    return lightning.Fabric(**TPU).launch(lambda fabric: weights_of(fabric_loop(fabric)[0]))


def one_device():
    model, k = Classifier(loaders=1), xm.get_ordinal()
    trainer(f"alone-{k}", accelerator="tpu", devices=[k], max_steps=2 + k).fit(model)
    return weights_of(model.net)


if __name__ == "__main__":
    record([fit_and_evaluate, predict, gathered, bf16, fabric], "parent")
    xmp.spawn(lambda index: record([one_device], index))
