"""Transformers' Trainer and Accelerate, with no word of Instep. For `instep run --replicas 2`."""

import accelerate
import torch
import transformers
from common import BATCH, Net, adam, folder, loss_of, record, samples, sgd, weights_of
from torch.utils.data import DataLoader


def language_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 16}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def texts():
    tokens = torch.randint(16, (32, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def trainer_for(output, batch_size, seed=0, **options):
    arguments = transformers.TrainingArguments(
        output,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        learning_rate=1e-2,
        num_train_epochs=1,
        save_steps=2,
        **options,
    )
    return transformers.Trainer(
        language_model(seed), arguments, train_dataset=texts(), eval_dataset=texts()
    )


def own_seed():
    """The first replica's weights must win, as they do on other devices."""
    return accelerate.PartialState().process_index


def trainer():
    first = trainer_for(folder() / "first", BATCH // 2, own_seed())
    first.train()
    loss = first.evaluate()["eval_loss"]
    first.save_model(folder() / "model")
    second = trainer_for(folder() / "second", BATCH // 2)
    second.train(resume_from_checkpoint=str(folder() / "first" / "checkpoint-2"))
    return {
        "device": first.model.device.type,
        "fused": first.optimizer.defaults["fused"],
        "weights": weights_of(first.model),
        "loss": loss,
        "resumed": weights_of(second.model),
    }


def accelerator():
    def prepared(seed):
        run, model = accelerate.Accelerator(), Net(seed)
        loader = DataLoader(samples(), BATCH // 2)
        return run, *run.prepare(model, adam(model.parameters()), loader)

    def epoch(run, model, optimizer, loader):
        for batch in loader:
            run.backward(loss_of(model, batch))
            run.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()

    first = prepared(own_seed())
    epoch(*first)
    first[0].save_state(folder() / "state")
    first[0].wait_for_everyone()
    run, model, _, loader = second = prepared(seed=1)
    run.load_state(folder() / "state")
    epoch(*second)
    with torch.no_grad():
        outputs = [run.gather_for_metrics(model(x)) for x, _ in loader]
    return weights_of(model), torch.cat(outputs).cpu()


def normed_and_clamped():
    run = accelerate.Accelerator(gradient_accumulation_steps=2)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), Net())
    loader = DataLoader(samples(), BATCH // run.num_processes)
    model, optimizer, loader = run.prepare(model, sgd(model.parameters()), loader)
    for batch in loader:
        with run.accumulate(model):
            run.backward(loss_of(model, batch))
            if run.sync_gradients:
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


if __name__ == "__main__":
    record([trainer, accelerator, normed_and_clamped], accelerate.PartialState().process_index)
