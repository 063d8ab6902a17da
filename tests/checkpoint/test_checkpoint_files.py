"""What a checkpoint's files hold, and what `load` refuses of them."""

import copy
import json
import os
import pickle
import shutil
import time
import zlib

import pytest
import safetensors.torch
import torch
from checkpoint_support import Net, Run, assert_same, names_in, on_threads

import instep


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save():
        run = Run(seed=9)
        run.step()
        for _ in range(2):
            instep.save(folder, model=run.model, optimizer=run.optimizer, keep=2)

    on_threads(2, save)
    return folder


def test_the_replicas_share_the_writing_and_write_nothing_twice(saved):
    parts = [safetensors.torch.load_file(file) for file in saved.glob("save-000002/*.safetensors")]
    sizes = [sum(x.numel() for x in part.values() if x.dim()) for part in parts]
    assert sum(sizes) == 3 * sum(parameter.numel() for parameter in Net().parameters())
    assert min(sizes) > 0.4 * sum(sizes)


def edit(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("pickled code ran",)


PART, MANIFEST = "part-00001.safetensors", "checkpoint.json"
DAMAGE = {
    "cut": (PART, edit(lambda data: data[:-1])),
    "cut in its header": (PART, edit(lambda data: data[:100])),
    "emptied": (PART, edit(lambda _: b"")),
    "grown": (PART, edit(lambda data: data + b"\0")),
    "a bit flipped": (PART, edit(lambda data: data[:-1] + bytes([data[-1] ^ 1]))),
    "a dtype changed": (PART, edit(lambda data: data.replace(b'"dtype":"F32"', b'"dtype":"I32"'))),
    "a rate changed": ("part-00000.safetensors", edit(lambda data: data.replace(b"0.02", b"0.03"))),
    "a pickle": (PART, edit(lambda _: pickle.dumps(Trap()))),
    "removed": (PART, os.remove),
    "of another save": (
        PART,
        lambda file: shutil.copy(file.parents[1] / "save-000001" / PART, file),
    ),
    "a manifest removed": (MANIFEST, os.remove),
    "a manifest cut": (MANIFEST, edit(lambda data: data[:-5])),
    "a part unlisted": (MANIFEST, edit(lambda data: data.replace(b'"parts": 2', b'"parts": 1'))),
    "a later version": (
        MANIFEST,
        edit(lambda data: json.dumps(json.loads(data) | {"version": 3}).encode()),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name_and_changes_no_replica(saved, tmp_path, damage):
    name, harm = DAMAGE[damage]
    harm(shutil.copytree(saved, tmp_path / "run") / "save-000002" / name)

    def load():
        model = Net()
        with pytest.raises(ValueError, match=f"nothing was changed.*save-000002/{name}"):
            instep.load(tmp_path / "run", model=model)
        assert_same(model.state_dict(), Net().state_dict())

    on_threads(2, load)


DEEP = "[" * 100_000 + "]" * 100_000


def tensor_file(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def floats(start, end):
    return {"dtype": "F32", "shape": [(end - start) // 4], "data_offsets": [start, end]}


def sparse(head):
    def write(file):
        file.write_bytes(head)
        os.truncate(file, 1 << 33)

    return write


def holding(data):
    return lambda file: file.write_bytes(data)


def record(text):
    metadata = {"instep": text, "instep_crc32": str(zlib.crc32(text.encode()))}
    return holding(tensor_file({"__metadata__": metadata}))


INDEX = "model.safetensors.index.json"
UNREADABLE = {
    "overlapping tensors": (
        "model.safetensors",
        holding(tensor_file({"weight": floats(0, 8), "bias": floats(0, 8)}, bytes(16))),
        "offset",
    ),
    "a deep header": ("model.safetensors", holding(tensor_file(f'{{"a":{DEEP}}}')), "header"),
    "a long header": ("model.safetensors", sparse((1 << 32).to_bytes(8, "little")), "limit"),
    "a deep index": (INDEX, holding(DEEP.encode()), "limit"),
    "a long index": (INDEX, lambda file: (file.touch(), os.truncate(file, 100_000_001)), "limit"),
    "a deep record": (f"save-000001/{PART}", record(DEEP), "limit"),
    "a record that is a list": (f"save-000001/{PART}", record("[]"), "not an object"),
    "a deep manifest": (f"save-000001/{MANIFEST}", holding(DEEP.encode()), "limit"),
    "an endless manifest": (
        f"save-000001/{MANIFEST}",
        holding(b'{"version": 1, "id": "", "parts": 1e999}'),
        "number of parts",
    ),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_is_refused_quickly_and_stops_no_save(saved, tmp_path, case):
    name, write, reason = UNREADABLE[case]
    shutil.copytree(saved / "save-000001", tmp_path / "save-000001")
    write(tmp_path / name)
    if name.startswith("save"):
        read = lambda: instep.load(tmp_path)  # noqa: E731
    else:
        model = torch.nn.LayerNorm(2)
        read = lambda: instep.parallelize(model, instep.Mesh(data=1), weights=tmp_path)  # noqa: E731
    start = time.process_time()
    with pytest.raises(ValueError, match=f"{name}.*{reason}"):
        read()
    assert time.process_time() - start < 1
    instep.save(tmp_path, step=1)
    assert instep.load(tmp_path) == {"step": 1}


def nested(levels):
    value = '"[{\\' * 300
    for _ in range(levels):
        value = {"in": value}
    return value


@pytest.mark.parametrize("writers", ["all", "first", "each"])
def test_what_could_not_be_loaded_is_not_saved(tmp_path, writers):
    path, loop = tmp_path / "run", []
    loop.append(loop)
    instep.save(path, value=nested(64), writers=writers)
    for value in nested(65), nested(5000), loop, "\0" * 15_000_000:
        with pytest.raises(ValueError, match=f"{path}.*limit"):
            instep.save(path, value=value, writers=writers)
    assert instep.load(path) == {"value": nested(64)}


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"], ids=ascii)
def test_a_tensor_may_have_any_name(tmp_path, name):
    tensors = {name: torch.ones(2), f"{name}'": torch.zeros(2)}
    instep.save(tmp_path, **tensors)
    assert_same(instep.load(tmp_path), tensors)


def with_attribute(name, value):
    model = Net()
    setattr(model, name, value)
    return {"model": model}


def with_optimizer(make):
    model = Net()
    return {"model": model, "optimizer": make(list(model.parameters()))}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {"model": Net(hidden=4)}, r"up\.weight has shape \[12, 6\] .* and \[4, 6\] here"),
        (lambda: with_attribute("more", torch.nn.Linear(1, 1)), r"lacks more\.bias"),
        (lambda: with_attribute("down", None), r"has the unknown down\.bias"),
        (lambda: with_optimizer(torch.optim.SGD), "was AdamW, and is now SGD"),
        (lambda: with_optimizer(lambda p: torch.optim.AdamW(p[1:])), r"groups of \[5\].*\[4\]"),
        (lambda: {"model": Net(), "scaler": Run().schedule}, "no object named scaler"),
    ],
)
def test_a_mismatch_is_refused_before_any_weight_changes(saved, build, message):
    given = build()
    before = copy.deepcopy(given["model"].state_dict())
    with pytest.raises(ValueError, match=message):
        instep.load(saved, **given)
    assert_same(given["model"].state_dict(), before)


def test_untied_weights_do_not_load_into_tied_ones(tmp_path):
    instep.save(tmp_path, **with_attribute("head", torch.nn.Linear(6, 11, bias=False)))
    with pytest.raises(ValueError, match="are tied in model, but not in the checkpoint"):
        instep.load(tmp_path, model=Net())


def test_bad_calls_say_what_to_do(tmp_path, saved):
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        instep.load(tmp_path / "nothing")
    with pytest.raises(TypeError, match="options/f is of type function, which only pickle"):
        instep.save(tmp_path, options={"f": names_in})
    with pytest.raises(TypeError, match="Module itself, not OrderedDict"):
        instep.save(tmp_path, model=Net().state_dict())
    with pytest.raises(ValueError, match="keep must be a positive integer"):
        instep.save(tmp_path, keep=0)
    with pytest.raises(IsADirectoryError, match="Name the file"):
        instep.save(tmp_path, writers="first")
    with pytest.raises(ValueError, match="Pass the folder"):
        instep.load(saved / "save-000002" / "part-00000.safetensors")
    assert not names_in(tmp_path)
