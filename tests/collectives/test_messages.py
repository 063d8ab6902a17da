"""Sends and receives, in any order in which they can be matched."""

import os
import random
import re
from unittest import mock

import pytest
import torch

import instep
from instep._base.native import core
from support import launch_by

REPLICAS = 4
# The last is more than a channel holds.
LENGTHS = (0, 3, 200_000)


# Threads have no process group, so these call what torch.distributed would.
def irecv(x, source, tag=0):
    return core.make_backend([]).recv([x], source, tag)


def recv(x, source):
    irecv(x, source).wait()


def send(x, target, tag=0):
    core.make_backend([]).send([x], target, tag).wait()


def drawn_messages():
    draw = random.Random(0)
    return [(*draw.sample(range(REPLICAS), 2), draw.choice(LENGTHS)) for _ in range(60)]


def payload(number, length):
    return torch.arange(length, dtype=torch.float32) + number


def send_all_before_any_wait(device):
    """Receives are posted at drawn times, and so a reply's often before its request has gone."""
    own, draw = instep.ordinal(), random.Random(instep.ordinal())
    numbered = list(enumerate(drawn_messages()))
    unposted = [(n, source, size) for n, (source, target, size) in numbered if target == own]
    posted = []

    def post_some(count):
        for number, source, length in [unposted.pop(0) for _ in unposted[:count]]:
            into = torch.empty(length, device=device)
            posted.append((number, into, irecv(into, source, tag=number)))

    for number, (source, target, length) in numbered:
        post_some(draw.randrange(2))
        if source == own:
            send(payload(number, length).to(device), target, tag=number)
    post_some(len(unposted))
    draw.shuffle(posted)
    for _, _, work in posted:
        work.wait()
    return {number: into.cpu().equal(payload(number, len(into))) for number, into, _ in posted}


def answer_after_two_requests(device):
    x = torch.zeros(LENGTHS[-1], device=device)
    if instep.ordinal() == 0:
        reply = irecv(x, 3)
        for value in 1, 2:
            send(torch.full_like(x, value), 3)
        reply.wait()
    if instep.ordinal() == 3:
        y = torch.empty_like(x)
        recv(x, 0)
        recv(y, 0)
        send(x + y, 0)
    return x.mean().item()


def both_scenarios():
    before = instep.metrics()["fallbacks"]
    scenarios = send_all_before_any_wait, answer_after_two_requests
    found = [[each(device) for each in scenarios] for device in (instep.device(), "cpu")]
    return found, instep.metrics()["fallbacks"] != before


def launch(way, is_strict, work, replicas):
    with mock.patch.dict(os.environ, INSTEP_STRICT=str(int(is_strict))):
        return launch_by(way, work, replicas=replicas)


@pytest.mark.parametrize(
    ("way", "is_strict"), [("threads", True), ("threads", False), ("gloo", True)]
)
def test_a_posted_receive_holds_up_no_send(way, is_strict):
    for ordinal, (found, fell_back) in enumerate(launch(way, is_strict, both_scenarios, REPLICAS)):
        expected = {n: True for n, each in enumerate(drawn_messages()) if each[1] == ordinal}
        assert found == [[expected, [3, 0, 0, 1][ordinal]]] * 2
        assert not fell_back


def ones(length=4, device="xla"):
    return torch.ones(length, device=device)


# What the second replica does while the first receives four floats from it.
MISTAKES = {
    "length": (lambda: send(ones(5), 0), r"send float32\[5\] to replica 0"),
    "tag": (lambda: send(ones(), 0, tag=1), "with tag 1"),
    "device": (lambda: send(ones(device="cpu"), 0), "must be received on it"),
    "collective": (lambda: instep.all_reduce(ones()).cpu(), r"called all_reduce\("),
    "circle": (lambda: recv(ones(), 0), "wait for each other"),
    "absence": (lambda: None, "Replica 1 finished"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_receive_that_nothing_matches_raises_in_lockstep(mistake):
    other_call, shown = MISTAKES[mistake]

    def work():
        other_call() if instep.ordinal() else recv(ones(), 1)

    with pytest.raises(instep.ReplicaError, match=shown) as caught:
        launch("threads", True, work, replicas=2)
    assert re.search(
        r"receive float32\[4\] from replica 1.*test_messages.py:\d+", str(caught.value)
    )
