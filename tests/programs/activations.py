"""Uses of a tensor-parallel model's activations, in each layout."""

import torch
from activation_uses import CASES, LAYOUTS, PLAN, Model, Use, batch
from common import record
from llama import llama, tokens

import instep


def case_of(name):
    def case():
        layout, use = CASES[name]
        data, shard, by_sequence = LAYOUTS[layout]
        mesh = instep.Mesh(data=data, tensor=2)
        model = instep.parallelize(Model(), mesh, PLAN, shard, by_sequence)
        found = use.outcome(model, batch(data)[mesh["data"].rank].to("xla"))
        torch.optim.SGD(model.parameters(), 0.5).step()
        instep.assert_replicas_equal(model)
        return [each.cpu() for each in found], instep.full_state_dict(model)

    case.__name__ = name
    return case


def hidden_states_of_llama():
    model = instep.parallelize(llama(), instep.Mesh(tensor=2), sequence_parallel=True)
    states = model(tokens(0).to("xla"), output_hidden_states=True).hidden_states
    sum(each[:, 1:].square().mean() for each in states).backward()
    norm = model.model.layers[0].post_attention_layernorm.weight
    # A model's outputs and a whole parameter's gradient are there for one replica to read.
    return [each.detach().cpu() for each in (*states, norm.grad)] if instep.ordinal() else None


def compiled():
    model = instep.parallelize(Model(), instep.Mesh(tensor=2), PLAN, sequence_parallel=True)
    optimizer, use = torch.optim.SGD(model.parameters(), 0.5), Use(hidden=["mean"])
    for block in model.blocks:
        block.compile(backend="instep")
    for _ in range(2):
        use.outcome(model, batch(1)[0].to("xla"))
        optimizer.step()
        optimizer.zero_grad()
    return instep.full_state_dict(model)


data = instep.world_size() // 2
cases = [case_of(name) for name, (layout, _) in CASES.items() if LAYOUTS[layout][0] == data]
record(cases + [hidden_states_of_llama, compiled] * (data == 1), instep.ordinal())
