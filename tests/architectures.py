"""Trains a tiny model of each architecture on the device, against eager, and prints the count.

python tests/architectures.py                        # All of them.
python tests/architectures.py causal/mixtral vision/.*  # Those whose names match.
python tests/architectures.py --tensor 2             # Those with a plan, split between replicas.
"""

import argparse
import collections
import copy
import functools
import importlib
import re
import sys
import warnings

import torch
import transformers

import instep
from instep._base.native import core
from instep._launch.spawning import spawn
from instep._parallel.tensor.model_plans import own_styles
from isolation import results_of
from support import counting
from tiny_models import FAMILIES

TRAINS = ("on the device", "falls back")
KINDS = (*TRAINS, "raises", "wrong", "crashes")
NO_ORACLE = "not in eager"
NO_PLAN = "has no plan"
TOLERANCE = 1e-4
RATE = 1e-5


class NoOracleError(Exception):
    pass


class NoPlanError(Exception):
    pass


def train(model, batches, device="cpu", dtype=torch.float32):
    """Each step's loss and gradients, by name."""
    torch.manual_seed(0)
    model = copy.deepcopy(model)
    if device == "xla" and instep.world_size() > 1:
        instep.parallelize(model, instep.Mesh(tensor=instep.world_size()))
    model = model.to(device)
    model = model if dtype == torch.float32 else model.to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    results = {}
    for step, batch in enumerate(batches, 1):
        given = {
            key: x.to(device, dtype if x.is_floating_point() else None, copy=True)
            for key, x in batch.items()
        }
        output = model(**given)
        loss = output["loss"] if "loss" in output else output[0].square().mean()
        loss.backward()
        optimizer.step()
        found = {"the loss": loss} | {name: p.grad for name, p in model.named_parameters()}
        for name, x in found.items():
            if x is not None:
                results[f"{name} in step {step}"] = x.detach().cpu().double()
        optimizer.zero_grad()
    return results


def in_eager(build, oracle):
    torch.manual_seed(0)
    model, draw = build()
    if instep.world_size() > 1 and not own_styles(model):
        raise NoPlanError
    batches = [draw(), draw()]
    expected = train(model.train(), batches, oracle)
    if not all(x.isfinite().all() for x in expected.values()):
        raise NoOracleError("its loss or a gradient is not finite")
    return model, batches, expected


def first_that_trains(list_builders, oracle):
    errors = []
    for build in list_builders():
        try:
            return in_eager(build, oracle)
        except NoPlanError:
            raise
        except Exception as error:
            errors.append(error)
    raise errors[0]


def excesses(actual, expected):
    """The distances that are past the tolerance."""
    # A bias before a norm or a softmax has a gradient of zero, and so nothing but rounding.
    gradients = [x for name, x in expected.items() if not name.startswith("the loss")]
    noise = 1e-6 * torch.nn.utils.get_total_norm(gradients)
    distances = {name: (actual[name] - x).norm() for name, x in expected.items()}
    return {
        name: distance
        for name, distance in distances.items()
        if not distance <= TOLERANCE * expected[name].norm() + noise
    }


def mismatch(model, batches, actual, expected):
    if actual.keys() != expected.keys():
        return f"only one has {min(actual.keys() ^ expected.keys())}"
    if not (distances := excesses(actual, expected)):
        return None
    try:
        exact = train(model, batches, dtype=torch.float64)
    except RuntimeError:
        exact = expected
    # Where the CPU is itself that far from float64, the device may be a few times as far.
    for name, distance in distances.items():
        if not (actual[name] - exact[name]).norm() <= 4 * (expected[name] - exact[name]).norm():
            return f"{name} is off by {distance / expected[name].norm():.2g} of its norm"
    return None


def describe(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def check(name, oracle):
    family, kind = name.split("/")
    try:
        model, batches, expected = first_that_trains(FAMILIES[family][kind], oracle)
    except NoPlanError:
        return NO_PLAN, ""
    except Exception as error:
        return NO_ORACLE, describe(error)
    try:
        with counting() as counts:
            actual = train(model, batches, "xla")
    except Exception as error:
        return "raises", describe(error)
    if problem := mismatch(model, batches, actual, expected):
        return "wrong", problem
    return TRAINS[bool(counts["fallbacks"])], ", ".join(counts["fallbacks"])


def check_on_replicas(check_one, replicas, name):
    """The worst of their results. As forks, they start with Transformers imported."""
    try:
        results = spawn(functools.partial(check_one, name), replicas, "fork")
    except instep.ReplicaError as error:
        return "crashes", describe(error)
    return max(results, key=lambda found: (NO_PLAN, NO_ORACLE, *KINDS).index(found[0]))


def print_table(counts):
    heads = ["Family", "Architectures", "Train in eager", *map(str.capitalize, KINDS), "Pass"]
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for family, each in counts.items():
        if total := each.total() - each[NO_ORACLE]:
            cells = [family, each.total(), total, *(each[kind] for kind in KINDS)]
            cells.append(f"{sum(each[kind] for kind in TRAINS) / total:.1%}")
            print(f"| {' | '.join(map(str, cells))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", help="regular expressions for family/architecture")
    parser.add_argument("--plain", action="store_true", help="StableHLO alone, as off the CPU")
    parser.add_argument("--oracle", choices=("cpu", "cuda"), default="cpu", help="eager's device")
    parser.add_argument("--tensor", type=int, default=1, help="replicas that split each model")
    options = parser.parse_args()
    names = [f"{family}/{kind}" for family, kinds in FAMILIES.items() for kind in kinds]
    names = [n for n in names if any(re.fullmatch(p, n) for p in options.patterns or [".*"])]

    def set_up():
        core.set_cpu_kernels(not options.plain)
        torch.backends.cudnn.allow_tf32 = False
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    counts = collections.defaultdict(collections.Counter)
    check_one = functools.partial(check, oracle=options.oracle)
    if options.tensor > 1:
        importlib.import_module("transformers.modeling_utils")
        check_one = functools.partial(check_on_replicas, check_one, options.tensor)
    for name, found in results_of(check_one, names, set_up):
        kind, detail = found or ("crashes", "")
        if kind == NO_PLAN:
            continue
        counts[name.partition("/")[0]][kind] += 1
        if kind != "on the device":
            print(f"{name} {kind}: {detail}", flush=True)
    print_table(counts)
    if not any(each[kind] for each in counts.values() for kind in KINDS):
        return "None of them trains in eager."
    return int(any(each[kind] for each in counts.values() for kind in KINDS if kind not in TRAINS))


if __name__ == "__main__":
    sys.exit(main())
