"""Transformers' families, split by their own plans. Replicas are forks, which import nothing."""

import copy
import functools
import warnings

import families
import torch
from common import error_of, folder, record
from families import FAMILIES, STEPS, build, train

import instep
from instep._launch.spawning import spawn


def split(model, data=1, **options):
    mesh = instep.Mesh(data=data, tensor=instep.world_size() // data)
    return instep.parallelize(model, mesh, **options)


def trained(model, family):
    """Every data replica takes the whole batch, so their mean is one device's loss."""
    instep.sync(wait=True)
    before = instep.metrics()
    history = train(model, family, "xla")
    after = instep.metrics()
    instep.assert_replicas_equal(model)
    return {
        "history": history,
        "weights": instep.full_state_dict(model),
        "whole": [name for name, x in model.named_parameters() if not hasattr(x, "to_local")],
        "falls back": after["fallbacks"] != before["fallbacks"],
        "executions": after["executions"] - before["executions"],
        "collectives": (after["collectives"] - before["collectives"]) / STEPS,
    }


def plain():
    found = {}
    for family in FAMILIES:
        found[family] = trained(model := split(build(family)), family)
        instep.save(folder() / family, model=model)
    return found


def loaded():
    found = {}
    for family in FAMILIES:
        instep.load(folder() / family, model=(model := split(build(family, seed=1))))
        found[family] = instep.full_state_dict(model)
    return found


def by_sequence():
    return {x: trained(split(build(x), sequence_parallel=True), x) for x in FAMILIES}


def from_meta():
    found = {}
    for family in "phi3", "mixtral":
        weights = folder() / f"{family}-{instep.ordinal()}"
        build(family).save_pretrained(weights, save_original_format=False)
        with torch.device("meta"):
            model = build(family)
        found[family] = trained(split(model, weights=weights), family)
    return found


def forms_of_experts():
    kinds = "eager", "batched_mm"
    return {x: trained(split(build("mixtral", experts_implementation=x)), "mixtral") for x in kinds}


def adapters():
    return trained(split(families.with_adapters("phi3")), "phi3")


def three_key_heads():
    return trained(split(families.with_three_key_heads()), "qwen2")


def generated_by_a_copy():
    names = "gemma3", "phi3", "mixtral", "t5"
    return {x: families.generate(copy.deepcopy(split(build(x))), x, "xla") for x in names}


def left_whole():
    with warnings.catch_warnings(record=True) as caught:
        model = split(families.with_what_cannot_be_split())
    return trained(model, "mixtral") | {"warnings": [str(each.message) for each in caught]}


def block_alone():
    blocks = split(torch.nn.ModuleList(build("qwen3").model.layers), sequence_parallel=True)
    return blocks[0].mlp.up_proj.weight.to_local().shape


def mistakes():
    cases = {
        "heads": (build("phi3", num_attention_heads=3, num_key_value_heads=1), None),
        "features": (build("mixtral", intermediate_size=9), None),
        "experts": (build("qwen2"), {"mlp": "experts"}),
        "proportions": (build("phi3"), {"qkv_proj": "column:3,1,1"}),
        "local": (build("gemma3"), {"[qkv]_proj": "column_local"}),
    }
    return {x: error_of(functools.partial(split, cases[x][0], plan=cases[x][1])) for x in cases}


def drawn_uses():
    model = split(families.projection(), plan={"0": "column:2,1,1"})
    return families.outcomes_of_drawn_uses(model[0], "xla")


def on_four():
    return {x: trained(split(build(x)), x) for x in ("gemma2", "gemma3", "phi3", "qwen3_moe")}


def sharded():
    found = {}
    for family in "gemma3", "phi3", "gpt_oss":
        model = build(family, use_cache=False)
        model.gradient_checkpointing_enable()
        found[family] = trained(split(model, data=2, shard="parameters"), family)
    return found


def loaded_on_four():
    instep.load(folder() / "phi3", model=(model := split(build("phi3", seed=1))))
    return instep.full_state_dict(model)


CASES = {
    2: [plain, loaded, by_sequence, from_meta, forms_of_experts, adapters, three_key_heads,
        generated_by_a_copy, left_whole, block_alone, mistakes, drawn_uses],
    4: [on_four, sharded, loaded_on_four],
}  # fmt: skip


def replica(count):
    record(CASES[count], f"{count}-{instep.ordinal()}")


for family in FAMILIES:
    build(family)  # For its imports.
for count in CASES:
    spawn(functools.partial(replica, count), count, "fork")
