"""Importing this makes `torch_xla` importable, as a layer over Instep. So does `instep run`.

The package and its version record lie in a folder that joins `sys.path` only now, so a process that
does not ask sees no torch_xla. Those that `multiprocessing` or Instep starts from this one inherit
it. Others, such as a `subprocess`, must ask for themselves.
"""

from instep._patches.torch_xla_path import offer_torch_xla

offer_torch_xla()
