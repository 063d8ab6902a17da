"""Scripts for Trainer, TRL and Accelerate that take a layout, and run on the CPU without one.

For `instep run --replicas 1`, which then forks the replicas.
"""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import contextlib
import dataclasses
import functools
import gc
from unittest import mock

import accelerate
import datasets
import decoders
import peft
import tokenizers
import torch
import transformers
from common import BATCH, PLAN, Net, adam, error_of, folder, loss_of, record, samples
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, SFTConfig, SFTTrainer

import instep
from instep._launch.spawning import spawn

WORDS = 30


@dataclasses.dataclass(frozen=True)
class Layout:
    data: int = 1
    tensor: int = 1
    # For `parallelize`, which is not called if this is None.
    options: dict | None = None
    # For the trainer.
    arguments: dict = dataclasses.field(default_factory=dict)
    # Other names for the two axes.
    axes: tuple = ("data", "tensor")

    def spread(self, model, **plan):
        if self.options is None:
            return model
        mesh = instep.Mesh(**dict(zip(self.axes, (self.data, self.tensor), strict=True)))
        return instep.parallelize(model, mesh, **plan, **self.options)


LAYOUTS = {
    "cpu": Layout(arguments={"use_cpu": True}),
    "plain": Layout(2),
    "tensor": Layout(1, 2, {}),
    "zero": Layout(2, 2, {"shard": "optimizer"}),
    "all": Layout(2, 2, {"shard": "parameters", "sequence_parallel": True}),
    "experts": Layout(2, 2, {}, axes=("expert", "context")),
    "fsdp": Layout(2, arguments={"fsdp": True}),
    "xla_fsdp": Layout(
        2, arguments={"fsdp": True, "fsdp_config": {"xla": True, "xla_fsdp_grad_ckpt": True}}
    ),
}


def built(kind, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "vocab_size": WORDS, "initializer_range": 0.2}
    return kind(kind.config_class(**sizes, **options))


def llama(**options):
    return built(transformers.LlamaForCausalLM, tie_word_embeddings=True, **options)


def mixtral():
    return built(transformers.MixtralForCausalLM, num_key_value_heads=2, num_local_experts=2)


def bert():
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return built(transformers.BertForSequenceClassification, **dropout)


def with_lora(model):
    targets = ["q_proj", "down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))


def texts(count):
    """Of unlike lengths, so that the replicas' losses weigh differently."""
    tokens = torch.randint(3, WORDS, (count, 8), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row[: 3 + row[0] % 6].tolist()} for row in tokens]


def padded(rows):
    ids = pad_sequence([torch.arange(8), *(torch.tensor(x["input_ids"]) for x in rows)], True)[1:]
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def classified(rows):
    batch = padded(rows)
    return batch | {"labels": batch["input_ids"][:, 0] % 2}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(texts(11))


def tokenizer():
    vocabulary = {f"w{index}": index for index in range(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.TokenizersBackend(tokenizer_object=words, pad_token="w0", eos_token="w2")


def arguments_for(layout, place, kind=transformers.TrainingArguments, **options):
    defaults = {
        "per_device_train_batch_size": 4 // layout.data,
        "per_device_eval_batch_size": BATCH // layout.data,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.5,
        "num_train_epochs": 1,
        "logging_steps": 2,
        "save_steps": 2,
        "include_num_input_tokens_seen": "non_padding",
        "disable_tqdm": True,
        "bf16": False,
    }
    return kind(str(place), **(defaults | layout.arguments | options))


def is_sharded(model):
    return any(hasattr(each, "full_tensor") for each in model.parameters())


def outcome_of(make, place):
    """Trains, evaluates, saves, and resumes in another trainer."""
    first = make(place / "first")
    first.train()
    first.evaluate()
    first.save_model(place / "model")
    first.accelerator.wait_for_everyone()
    second = make(place / "second")
    second.train(resume_from_checkpoint=str(place / "first" / "checkpoint-2"))
    timings = "runtime", "per_second"
    logs = [
        {name: float(x) for name, x in log.items() if not name.endswith(timings)}
        for log in first.state.log_history
    ]
    return first, {
        "logs": logs,
        "batch": first.get_total_train_batch_size(first.args),
        "weights": instep.full_state_dict(first.model),
        "resumed": instep.full_state_dict(second.model),
        "is_sharded": is_sharded(first.model),
    }


def trainer(layout, place, model=llama, collate=padded, **options):
    def make(output):
        arguments = arguments_for(layout, output, **options)
        return transformers.Trainer(
            layout.spread(model()), arguments, collate, texts(24), texts(13)
        )

    first, outcome = outcome_of(make, place)
    for name, rows in {"few": texts(3), "stream": Stream()}.items():
        logits, labels, metrics = first.predict(rows)
        outcome[name] = torch.tensor(logits), torch.tensor(labels), metrics["test_loss"]
    return outcome


def lora(layout, place):
    return trainer(layout, place, lambda: with_lora(llama()), activation_checkpointing=True)


def experts(layout, place):
    return trainer(layout, place, mixtral)


def classifier(layout, place):
    whole = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": BATCH}
    options = {"accelerator_config": {"split_batches": True}, "dataloader_num_workers": 1}
    outcome = trainer(layout, place, bert, classified, **whole, **options)
    del outcome["batch"]  # Trainer misreports it for split batches, on any device.
    return outcome


def generate(layout, place):
    """By Seq2SeqTrainer, whose gathers are its own."""
    kind = transformers.Seq2SeqTrainingArguments
    arguments = arguments_for(layout, place, kind, predict_with_generate=True)
    made = transformers.Seq2SeqTrainer(llama(), arguments, padded, processing_class=tokenizer())
    return torch.tensor(made.predict(texts(5), max_new_tokens=2).predictions)


def dropout_in_bf16(layout, place):
    return trainer(layout, place, lambda: llama(attention_dropout=0.3), bf16=True)


def sft(layout, place, model=llama):
    def make(output):
        # Its evaluation averages over batches, so their size counts.
        arguments = arguments_for(layout, output, SFTConfig, per_device_eval_batch_size=2)
        train, test = (datasets.Dataset.from_list(texts(count)) for count in (24, 5))
        return SFTTrainer(layout.spread(model()), arguments, None, train, test, tokenizer())

    return outcome_of(make, place)[1]


def sft_of_a_mixture(layout, place):
    return sft(layout, place, mixtral)


def dpo(layout, place):
    def pairs(count):
        said = [" ".join(f"w{x}" for x in row["input_ids"]) for row in texts(2 * count)]
        rows = zip(said[:count], said[count:], strict=True)
        return datasets.Dataset.from_list(
            [{"prompt": "w3 w4", "chosen": f" {x}", "rejected": f" {y}"} for x, y in rows]
        )

    def make(output):
        arguments = arguments_for(layout, output, DPOConfig)
        data = {"train_dataset": pairs(24), "eval_dataset": pairs(5)}
        model = layout.spread(llama())
        return DPOTrainer(model, llama(seed=1), arguments, processing_class=tokenizer(), **data)

    return outcome_of(make, place)[1]


def new_accelerator(**options):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return accelerate.Accelerator(**options)


def accelerator(layout, place):
    def prepared():
        options = {"cpu": "use_cpu" in layout.arguments, "gradient_accumulation_steps": 2}
        if "fsdp" in layout.arguments:
            options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        run, model = new_accelerator(**options), layout.spread(llama())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
        # It steps once for each batch that the replicas take.
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, run.num_processes, 0.5)
        loader = DataLoader(texts(16), 4 // run.num_processes, collate_fn=padded)
        return run, *run.prepare(loader, model, optimizer, schedule)

    def epoch(run, loader, model, optimizer, schedule):
        losses = []
        for batch in loader:
            with run.accumulate(model):
                tokens = run.gather(batch["labels"][:, 1:].ne(-100).sum()).sum()
                loss = model(**batch, num_items_in_batch=tokens).loss * run.num_processes
                run.backward(loss)
                if run.sync_gradients:
                    run.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            losses.append(run.reduce(loss.detach(), "mean").item())
        return losses

    first = prepared()
    losses = epoch(*first)
    first[0].save_state(place / "state")
    first[0].wait_for_everyone()
    run, _, model, *_ = second = prepared()
    run.load_state(place / "state")
    losses += epoch(*second)
    state = run.get_state_dict(model)
    model.save_pretrained(place / "model", is_main_process=run.is_main_process, state_dict=state)
    run.save_model(model, place / "bare")
    with torch.no_grad():
        loader = run.prepare(DataLoader(texts(5), 2, collate_fn=padded))
        logits = [run.gather_for_metrics(model(**batch).logits) for batch in loader]
    with run.split_between_processes(list(range(5))) as own:
        shared_out = accelerate.utils.gather_object(own)
    return {
        "logs": losses,
        "weights": instep.full_state_dict(model),
        "logits": torch.cat(logits).cpu(),
        "shared_out": shared_out,
        "is_sharded": is_sharded(model),
    }


def plain_beside_split():
    """Accelerate spreads the plain one itself, and they share a loader."""
    run = new_accelerator()
    split = instep.parallelize(Net(), instep.Mesh(data=2, tensor=2), PLAN)
    *models, loader = run.prepare(split, Net(instep.ordinal()), DataLoader(samples(), BATCH // 2))
    optimizers = [run.prepare(adam(each.parameters())) for each in models]
    for batch in loader:
        for model, optimizer in zip(models, optimizers, strict=True):
            run.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return [instep.full_state_dict(each) for each in models]


def collectives_in_a_step():
    """Without accumulation, and with it."""

    class Counter(transformers.TrainerCallback):
        def on_step_end(self, *_args, **_kwargs):
            instep.sync(wait=True)
            counts.append(instep.metrics()["collectives"])

    counts, layout = [], Layout(2, 1, {})
    quiet = {"save_strategy": "no", "logging_strategy": "no", "include_num_input_tokens_seen": "no"}
    for steps in (1, 3):
        options = {"gradient_accumulation_steps": steps, "max_steps": 3, **quiet}
        arguments = arguments_for(layout, folder() / "counted", **options)
        model = layout.spread(llama())
        transformers.Trainer(model, arguments, padded, texts(36), callbacks=[Counter()]).train()
    return counts[2] - counts[1], counts[5] - counts[4]


def fsdp_settings():
    def outcome(**settings):
        plugin = accelerate.FullyShardedDataParallelPlugin(**settings)
        model, calls = torch.nn.Sequential(Net()), []
        model[0].register_forward_pre_hook(lambda *_: calls.append(1))
        with mock.patch.dict(os.environ):
            model = new_accelerator(fsdp_plugin=plugin).prepare(model)
        (output := model(torch.ones(2, 4).to("xla"))).sum().backward()
        model.requires_grad_(False)
        instep.sync(wait=True)
        before = instep.metrics()["collectives"]
        model(torch.ones(2, 4).to("xla")).cpu()
        gathers = instep.metrics()["collectives"] > before
        return is_sharded(model), gathers, output.dtype, len(calls) - 1

    blocks = {
        "auto_wrap_policy": "transformer_based_wrap",
        "transformer_cls_names_to_wrap": ["Net"],
    }
    return [
        outcome(),
        outcome(reshard_after_forward="NO_SHARD"),
        outcome(fsdp_version=2, reshard_after_forward=False),
        outcome(fsdp_version=2, mixed_precision_policy="bf16"),
        outcome(fsdp_version=2, activation_checkpointing=True, **blocks),
    ]


def refusals():
    def split(model=Net):
        return instep.parallelize(model(), instep.Mesh(tensor=2), PLAN if model is Net else None)

    def trainer_with(model, config=None, kind=transformers.TrainingArguments):
        arguments = kind(str(folder() / "refused"), fsdp=config is not None, fsdp_config=config)
        return transformers.Trainer(model, arguments, padded, texts(4))

    def loader_first():
        run = new_accelerator()
        run.prepare(Net(), DataLoader(samples()))
        run.prepare(split())

    def late_adapter():
        model = instep.parallelize(llama(), instep.Mesh(data=2))
        trainer_with(with_lora(model)).train()

    def whole():
        return instep.parallelize(llama(), instep.Mesh(data=2))

    groups = {"xla": True, "xla_fsdp_settings": {"sharding_groups": [[0], [1]]}}
    attempts = {
        "loader_first": loader_first,
        "two_meshes": lambda: new_accelerator().prepare(split(), whole()),
        "late_adapter": late_adapter,
        "unsharded": lambda: trainer_with(whole(), {}).train(),
        "pipeline": lambda: trainer_with(
            instep.parallelize(decoders.build("llama"), instep.Mesh(pipeline=2))
        ),
        "offload": lambda: trainer_with(llama(), {"cpu_offload": True}),
        "groups": lambda: trainer_with(llama(), groups),
        "spmd": lambda: trainer_with(llama(), {"xla": True, "xla_fsdp_v2": True}),
        "completions": lambda: trainer_with(split(llama), kind=GRPOConfig),
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


RUNS = [
    *((trainer, name) for name in ("tensor", "all", "xla_fsdp")),
    *((accelerator, name) for name in ("tensor", "zero", "fsdp")),
    (lora, "all"),
    (experts, "fsdp"),
    (classifier, "plain"),
    (sft, "all"),
    (sft_of_a_mixture, "experts"),
    (dpo, "fsdp"),
]
# Each has a test of its own.
OTHER_RUNS = [(dropout_in_bf16, "tensor"), (generate, "plain")]


def run(script, name, root):
    (place := root / f"{script.__name__}-{name}").mkdir(exist_ok=True)
    with mock.patch.dict(os.environ), contextlib.redirect_stdout(None):
        return script(LAYOUTS[name], place)


def case_of(script, name):
    case = functools.partial(run, script, name, folder())
    case.__name__ = f"{script.__name__}-{name}"
    return case


def serve(size):
    runs = (x for x in RUNS + OTHER_RUNS if LAYOUTS[x[1]].data * LAYOUTS[x[1]].tensor == size)
    others = [refusals, fsdp_settings, collectives_in_a_step] if size == 2 else [plain_beside_split]
    record([case_of(*each) for each in runs] + others, f"{size}-{instep.ordinal()}")


if __name__ == "__main__":
    gc.freeze()  # Trainer collects often, and in a fork that would copy every page.
    for size in (2, 4):
        spawn(functools.partial(serve, size), size, "fork")
