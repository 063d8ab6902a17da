"""Replicas for tests that compile so many models that XLA's optimizer would take minutes."""

import contextlib
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import cloudpickle

import instep

FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"


@contextlib.contextmanager
def launcher(**environment):
    """Yields `launch(fn, *args, replicas)`. Its threads live in a process of their own, since XLA
    reads its flags once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, XLA_FLAGS=FLAGS, **environment):
            pool.submit(int).result()

        def launch(fn, *args, replicas):
            work = cloudpickle.dumps((fn, args, replicas))
            return pickle.loads(pool.submit(_launch, work).result())

        yield launch


def _launch(work):
    return pickle.dumps(instep.launch(*pickle.loads(work), threads=True))
