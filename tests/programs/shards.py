"""Uses of a parallel model's parameters, and their ways to a file, in each layout."""

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_xla.core.xla_model as xm
import transformers
from common import error_of, folder, record
from llama import llama, tokens, with_adapters
from shard_uses import CASES, PLAN, Model, Run
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import instep

# The axes, and what is sharded along the data axis.
LAYOUTS = {
    "tensor": ({"data": 1, "tensor": 2}, None),
    "optimizer": ({"data": 2}, "optimizer"),
    "parameters": ({"data": 2}, "parameters"),
    "both": ({"data": 2, "tensor": 2}, "parameters"),
}


def run_in(layout):
    if layout == "fully_shard":
        mesh = instep.Mesh(data=2)
        model = fully_shard(Model(), mesh=mesh.to_device_mesh())
    else:
        axes, shard = LAYOUTS[layout]
        model = instep.parallelize(Model(), mesh := instep.Mesh(**axes), PLAN, shard)
    data = mesh["data"]
    return Run(model, data.rank, data.size, lambda x: instep.all_reduce(x, "mean", data))


def case_of(name):
    def case():
        layout, use = CASES[name]
        return run_in(layout).outcome(use)

    case.__name__ = name
    return case


def refused_saves():
    model, file = run_in("parameters").model, folder() / f"kept-{instep.ordinal()}"
    file.write_text("earlier")
    saves = [
        lambda: torch.save({"state": model.state_dict()}, file),
        lambda: torch.save(model, file),
        lambda: safetensors.torch.save_file(model.state_dict(), file),
    ]
    errors = [error_of(each) for each in saves] if instep.ordinal() == 0 else []
    return errors, file.read_text(), repr(model.head.weight) if instep.ordinal() else ""


def saved_by_torch_xla():
    xm.save(run_in("tensor").model.state_dict(), folder() / "xm.pt")
    instep.barrier()
    return torch.load(folder() / "xm.pt")


def adamw(run):
    return torch.optim.AdamW(run.model.parameters(), lr=0.1, eps=1e-4)


def state_of(run, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(run.model, optimizer), strict=True))


def resumed():
    """Each step is in another layout, through one kind of checkpoint or the other."""
    optimizer = adamw(run := run_in("tensor"))
    for step, layout in enumerate(["fully_shard", "parameters", "fully_shard", "optimizer"]):
        run.step(optimizer=optimizer)
        path = folder() / f"step-{step}"
        if step < 2:
            saving = dcp.async_save(state_of(run, optimizer), checkpoint_id=path)
            run.step(optimizer=optimizer).item()  # The save must not see it, nor disturb it.
            saving.result()
            optimizer = adamw(run := run_in(layout))
            dcp.load(state := state_of(run, optimizer), checkpoint_id=path)
            set_state_dict(
                run.model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        else:
            instep.save(path, model=run.model, optimizer=optimizer)
            optimizer = adamw(run := run_in(layout))
            instep.load(path, model=run.model, optimizer=optimizer)
    run.step(optimizer=optimizer)
    return instep.full_state_dict(run.model)


def merged():
    found = []
    for layout in "tensor", "parameters":
        axes, shard = LAYOUTS[layout]
        model = instep.parallelize(with_adapters(), instep.Mesh(**axes), shard=shard)
        model = model.merge_and_unload().eval()
        found.append((instep.full_state_dict(model), model(tokens(0).to("xla")).logits.cpu()))
    return found


def saved_by_trainer():
    model = instep.parallelize(llama(), instep.Mesh(data=2), shard="parameters")
    options = transformers.TrainingArguments(folder() / "trainer", report_to=[])
    transformers.Trainer(model, options).save_model()
    instep.barrier()
    return transformers.LlamaForCausalLM.from_pretrained(folder() / "trainer").state_dict()


def written_apart():
    run = run_in("parameters")
    run.block.in_forward = lambda block: block.up.bias.data.fill_(instep.ordinal())
    return error_of(run.loss)


def transformed():
    def error_in(layout):
        run = run_in(layout)
        return error_of(lambda: torch.func.jacrev(run.block)(torch.ones(3, device="xla")))

    return [error_in(layout) for layout in ("tensor", "optimizer", "parameters")]


def moved_to_the_cpu():
    def outputs_in(layout):
        run = run_in(layout)
        run.step()
        on_cpu = run.model.cpu()(torch.arange(3)).detach()
        run.model.to("xla")
        return on_cpu, run.step().cpu()

    return [outputs_in(layout) for layout in ("tensor", "optimizer", "parameters")]


def evaluated_alone():
    run = run_in("optimizer")
    run.block.in_forward = lambda block: block.up.weight.data.clamp_(-0.1, 0.1)
    with torch.no_grad():
        return [run.loss().item() for _ in range(2 * instep.ordinal())]


if __name__ == "__main__":
    dist.init_process_group("xla")
    on_four = instep.world_size() == 4
    cases = [case_of(name) for name in CASES if name.startswith("both") == on_four]
    if not on_four:
        cases += [
            refused_saves,
            saved_by_torch_xla,
            resumed,
            merged,
            written_apart,
            transformed,
            moved_to_the_cpu,
            evaluated_alone,
            saved_by_trainer,
        ]
    record(cases, instep.ordinal())
