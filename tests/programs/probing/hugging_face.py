"""Probes of the patches to Accelerate, Transformers and TRL."""

import os
from unittest import mock

import accelerate
import kernels
import torch
import transformers
from common import PLAN, Net, loss_of, samples, sgd, weights_of
from torch.utils.data import DataLoader
from transformers import MixtralConfig, MixtralForCausalLM
from trl.kernels import ChunkedLogProbFunction

import instep
from instep._runtime.collectives import gather_objects
from probing.forks import are_close, on_two, through_a_file


def kernelizes():
    model = Net().to("xla")
    return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="xla") is model


def accelerate_starts_equal():
    return are_close(
        *on_two(lambda: weights_of(accelerate.Accelerator().prepare(Net(instep.ordinal()))))
    )


def knows_no_gpu():
    with (
        mock.patch("torch_xla.runtime.device_type", return_value="CUDA"),
        accelerate.Accelerator(mixed_precision="bf16").autocast(),
    ):
        return torch.is_autocast_enabled("xla")


def among_peers(probe):
    """It gets an accelerator and a model whose two replicas share each batch."""

    def work():
        model = instep.parallelize(Net(), instep.Mesh(tensor=2), PLAN)
        return bool(probe(accelerate.Accelerator(), model))

    return lambda: all(on_two(work))


def is_same_on_all(value):
    return len(set(gather_objects(value))) == 1


def derives_a_whole_head(_run, model):
    def gradient(weight):
        hidden = torch.ones(2, 4).to(weight.device).requires_grad_()
        targets = torch.tensor([0, 5]).to(weight.device)
        ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 8)[0].sum().backward()
        return hidden.grad.cpu()

    return gradient(model.up.weight).allclose(gradient(Net().up.weight), atol=1e-5)


def deals_for_the_model_that_follows(run, _model):
    return len(run.prepare(DataLoader(range(4)), Net())[0]) == 2


def shuffles_alike(run, _model):
    torch.default_generator.manual_seed(instep.ordinal())
    return is_same_on_all(str(list(run.prepare(DataLoader(range(9), 9, shuffle=True)))))


def clips_a_mean(run, _model):
    weight = torch.ones((), device="xla", requires_grad=True)
    run.prepare(sgd([weight]))
    weight.backward()
    return run.clip_grad_norm_([weight], 9) == 1


def keeps_all_inputs(run, _model):
    with run.split_between_processes([0, 1]) as own:
        return own == [0, 1]


def schedules_once(run, model):
    optimizer = sgd(model.parameters())
    _, schedule = run.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    schedule.step()
    return schedule.scheduler.last_epoch == 1


def seeds_alike(_run, _model):
    accelerate.utils.set_seed(0, device_specific=True)
    return torch.initial_seed() == 0


def shards_for_the_plugin():
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    return hasattr(accelerate.Accelerator(fsdp_plugin=plugin).prepare(Net()).up.weight, "to_local")


class Classifier(Net):
    """As Transformers' own do, it takes a count of the items, and ignores it."""

    def forward(self, x, labels, **_options):
        return {"loss": loss_of(super().forward, (x, labels))}


def rows(count):
    return [{"x": x, "labels": label} for x, label in samples(count)]


def trainer_of(model, **options):
    arguments = transformers.TrainingArguments(
        f"trainer-{os.getppid()}", per_device_eval_batch_size=2, disable_tqdm=True, **options
    )
    return transformers.Trainer(model, arguments, train_dataset=rows(4))


def gives_the_loss_of(count):
    found = trainer_of(Classifier()).evaluate(rows(count))["eval_loss"]
    return abs(found - loss_of(Net(), samples(count)[:])) < 1e-5


def reports_the_mean_loss():
    trainer = trainer_of(
        Classifier(), per_device_train_batch_size=2, max_steps=1, save_strategy="no"
    )
    return abs(trainer.train().training_loss - loss_of(Net(), samples(4)[:])) < 1e-5


def sums_operations():
    (trainer := trainer_of(Net())).current_flos = 1
    trainer.store_flos()
    return trainer.state.total_flos == 2


def restores_experts(load):
    def mixture():
        sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 4, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
        return MixtralForCausalLM(MixtralConfig(**sizes, **heads))

    (saved := mixture()).save_pretrained(path := f"experts-{os.getpid()}")
    trainer = trainer_of(mixture())
    trainer.state.best_model_checkpoint = path
    load(trainer, path)
    return are_close(weights_of(trainer.model), weights_of(saved))


def on_both(probe):
    return lambda: all(on_two(probe))


PROBES = {
    "trl.kernels.chunked_logprob:ChunkedLogProbFunction.apply": among_peers(derives_a_whole_head),
    "Accelerator": on_both(shards_for_the_plugin),
    "prepare": among_peers(deals_for_the_model_that_follows),
    "prepare_data_loader": among_peers(shuffles_alike),
    "clip_grad_norm_": among_peers(clips_a_mean),
    "get_state_dict": among_peers(lambda run, model: through_a_file(run.get_state_dict(model))),
    "num_processes": among_peers(lambda run, _: run.num_processes == 1),
    "process_index": among_peers(lambda run, _: run.process_index == 0),
    "_tpu_gather": among_peers(lambda run, _: len(run.gather(torch.ones(1))) == 1),
    "reduce": among_peers(lambda run, _: run.reduce(torch.ones(())) == 1),
    "split_between_processes": among_peers(keeps_all_inputs),
    "step": among_peers(schedules_once),
    "set_seed": among_peers(seeds_alike),
    "gather_object": lambda: (
        accelerate.utils.gather_object([accelerate.PartialState() and 1]) == [1]
    ),
    "_get_dataloader": among_peers(
        lambda _, model: (
            trainer_of(model).get_train_dataloader().worker_init_fn.keywords["rank"] == 0
        )
    ),
    "get_total_train_batch_size": among_peers(
        lambda _, model: (x := trainer_of(model)).get_total_train_batch_size(x.args) == 8
    ),
    "Trainer": lambda: trainer_of(Net(), fsdp=True),
    "create_accelerator_and_postprocess": among_peers(
        lambda *_: trainer_of(Net()).accelerator.num_processes == 2
    ),
    "compute_loss": on_both(lambda: gives_the_loss_of(4)),
    "evaluation_loop": on_both(lambda: gives_the_loss_of(3)),
    "_finalize_training": on_both(reports_the_mean_loss),
    "store_flos": on_both(sums_operations),
    "_load_from_checkpoint": lambda: restores_experts(
        lambda x, path: x._load_from_checkpoint(path)
    ),
    "_load_best_model": lambda: restores_experts(lambda x, _: x._load_best_model()),
    "kernelize": kernelizes,
    "prepare_model": accelerate_starts_equal,
    "is_torch_xla_available": knows_no_gpu,
}
