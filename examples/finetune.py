"""Fine-tunes a pretrained language model on a text, on any number of replicas.

instep run --replicas 2 examples/finetune.py --text my_notes.txt
instep run --replicas 4 examples/finetune.py --tensor-parallel 2 --shard parameters --resume
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from corpus import read_text
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import instep

AXES = "pipeline", "expert", "context", "tensor"
PADDING = -100  # The label that cross entropy ignores.
STEPS_FOR_A_READ = 5  # A read waits for the device, which then waits for the next step.


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text.")
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, help="a text file (default: Python's own manual)")
    add("--encoding", help="the file's encoding (default: detected)")
    add("--output", type=Path, default=Path("finetuned"), help="the folder to save the model in")
    add("--steps", type=int, default=30, help="optimizer steps in all")
    add("--batch-size", type=int, default=4, help="sequences for each data replica")
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--lr", type=float, default=1e-4, help="the peak learning rate")
    add("--precision", choices=["float32", "bf16"], default="float32", help="of the products")
    add("--tensor-parallel", type=int, default=1, metavar="T", help="split layers among T replicas")
    add("--pipeline-parallel", type=int, default=1, metavar="P", help="divide blocks among P")
    add("--context-parallel", type=int, default=1, metavar="C", help="divide sequences among C")
    add("--expert-parallel", type=int, default=1, metavar="E", help="divide experts among E")
    add("--micro-batches", type=int, default=1, metavar="M", help="parts of a replica's batch")
    add("--shard", choices=["optimizer", "parameters"], help="what the data replicas divide")
    add("--save-every", type=int, default=500, metavar="N", help="steps between checkpoints")
    add("--resume", action="store_true", help="go on from the output's checkpoint, if it has one")
    options = parser.parse_args()
    for name, value in vars(options).items():
        if type(value) in (int, float) and value <= 0:
            sys.exit(f"--{name.replace('_', '-')} must be positive.")
    if options.output.exists() and not options.output.is_dir():
        sys.exit(f"--output must be a folder, and {options.output} is a file.")
    options.mesh = make_mesh(options)
    options.replicas = options.mesh["data", "expert"].size  # Those that get different data.
    return options


def make_mesh(options: argparse.Namespace) -> instep.Mesh:
    """The replicas that no option takes form the data axis."""
    sizes = {axis: getattr(options, f"{axis}_parallel") for axis in AXES}
    data, left = divmod(instep.world_size(), math.prod(sizes.values()))
    if left:
        given = " times ".join(f"--{axis}-parallel" for axis in AXES if sizes[axis] > 1)
        sys.exit(f"{given} must divide the number of replicas, {instep.world_size()}.")
    return instep.Mesh(pipeline=sizes.pop("pipeline"), data=data, **sizes)


def to_sequences(tokens: list[int], length: int) -> Tensor:
    """Rows of `length` inputs and one more token, so that each input has the next as its label."""
    padded = tokens + [PADDING] * (-(len(tokens) - 1) % length)
    return torch.tensor(padded).unfold(0, length + 1, length)


def as_batch(rows: Tensor) -> dict[str, Any]:
    inputs = rows[:, :-1]
    return {
        "input_ids": inputs.clamp(min=0),
        "attention_mask": inputs != PADDING,
        "shift_labels": rows[:, 1:].contiguous(),
        "use_cache": False,
    }


def mean_loss(output: Any, batch: dict[str, Any]) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, 1), batch["shift_labels"].flatten())


def label_count(batch: dict[str, Any]) -> Tensor:
    return (batch["shift_labels"] != PADDING).sum()


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Tensor]) -> float:
    model.eval()
    sums = torch.zeros(2, device=instep.device())
    for rows in batches:
        batch = as_batch(rows)
        loss, count = mean_loss(model(**batch), batch), label_count(batch)
        sums += torch.stack([loss * count, count])
        instep.sync()  # No optimizer ends the step here.
    return instep.global_mean(sums[0], sums[1]).item()


def resume(checkpoint: Path, state: dict[str, object]) -> int:
    """Restores the state, whatever layout saved it. Returns the number of steps already taken."""
    try:
        return instep.load(checkpoint, **state)["step"]
    except FileNotFoundError:
        return 0
    except ValueError as error:
        sys.exit(str(error))


def train(model: nn.Module, batches: Iterable[Tensor], options: argparse.Namespace) -> None:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, options.steps // 10, options.steps
    )
    checkpoint = options.output / "checkpoint"
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": batches}
    done = resume(checkpoint, state) if options.resume else 0
    earlier = max(checkpoint.glob("save-*/checkpoint.json"), default=None)
    if earlier and not options.resume and instep.ordinal() == 0:
        print(f"Starting afresh, without --resume. The earlier run stays in {earlier.parent}.")
    epochs = (rows for _ in itertools.count() for rows in batches)
    steps = range(done + 1, options.steps + 1)
    bar = tqdm(steps, initial=done, total=options.steps, unit="step", disable=instep.ordinal() != 0)
    start, tokens = time.perf_counter(), 0
    for step, rows in zip(bar, epochs, strict=False):
        with torch.autocast("xla", torch.bfloat16, enabled=options.precision == "bf16"):
            # It ends with the gradients of the mean over all the replicas' labels.
            loss = instep.forward_backward(
                model, as_batch(rows), options.micro_batches, mean_loss, weight=label_count
            )
        instep.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # Launches all of the above as one compiled program.
        optimizer.zero_grad()
        schedule.step()
        tokens += rows[:, 1:].numel() * options.replicas
        if instep.ordinal() == 0 and (step % STEPS_FOR_A_READ == 0 or step == options.steps):
            value, now = loss.item(), time.perf_counter()
            bar.set_postfix_str(f"loss {value:.3f}, {tokens / (now - start):,.0f} tokens/s")
            start, tokens = now, 0
        must_stop = instep.preempted()  # True on all replicas, once any has had a SIGTERM.
        if must_stop or step % options.save_every == 0:
            instep.save(checkpoint, **state, step=step, wait=must_stop)
        if must_stop:
            sys.exit(f"Preempted. Step {step} is saved in {checkpoint}: go on with --resume.")


def main() -> None:
    options = parse_options()
    text = read_text(options.text, options.encoding)
    mesh, replicas = options.mesh, options.replicas
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {options.model}: {str(error).splitlines()[0]}")
    if options.length > (longest := getattr(model.config, "max_position_embeddings", sys.maxsize)):
        sys.exit(f"This model takes at most {longest} tokens. Lower --length.")

    tokens = tokenizer(text, verbose=False).input_ids
    step_rows = options.batch_size * replicas
    if len(tokens) <= (needed := (step_rows + replicas - 1) * options.length + 1):
        sys.exit(
            f"The text has {len(tokens)} tokens, and a step and a test need over {needed}. "
            "Give more text, or lower --length or --batch-size."
        )
    rows = to_sequences(tokens, options.length)
    held = min(max(len(rows) // 20, replicas), len(rows) - step_rows, 4 * step_rows)

    torch.manual_seed(0)
    try:
        instep.parallelize(model, mesh, shard=options.shard)
    except ValueError as error:
        sys.exit(str(error))
    training = DataLoader(rows[:-held], options.batch_size, shuffle=True, drop_last=True)
    held_out = instep.loader(DataLoader(rows[-held:], options.batch_size), mesh)

    before = evaluate(model, held_out)
    train(model, instep.loader(training, mesh), options)
    after = evaluate(model, held_out)
    weights = instep.full_state_dict(model)  # Every replica gives its shards.
    if instep.ordinal() == 0:
        model.save_pretrained(options.output, state_dict=weights)
        tokenizer.save_pretrained(options.output)
        print(f"Held-out loss: {before:.4f} before, {after:.4f} after. Saved to {options.output}.")


if __name__ == "__main__":
    main()
