"""What one replica has to save."""

import hashlib
import json
from typing import Any

from instep._checkpoint import comparing, objects, replica
from instep._checkpoint.encoding import Encoder, Held
from instep._checkpoint.gathering import chunks_of
from instep._checkpoint.part import Chunk
from instep._checkpoint.together import on_all
from instep._data.loader import Loader
from instep._runtime import job
from instep._runtime.collectives import gather_objects
from instep._sharding import checksums
from instep._sharding.layout import Piece
from instep._sharding.shard import is_bare


class Snapshot:
    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self._encoder = Encoder()
        self._of_models: set[str] = set()
        self.tensors = self._encoder.tensors
        self.items: dict[str, Any] = {}
        self.replica: Any = None
        # The pieces that this replica writes, if all write.
        self.share: dict[str, list[Piece]] = {}

    def collect(self) -> None:
        names = objects.parameter_names(self.given)
        for name, value in self.given.items():
            kind, earlier = objects.kind_of(value), set(self.tensors)
            is_model = kind == "module" and next(value.parameters(), None) is not None
            if isinstance(value, Loader):
                value = None  # It is among the replica's own.
            elif kind == "module":
                value = objects.module_state(value)
            elif kind == "optimizer":
                value = objects.optimizer_state(value, names)
            elif kind == "object":
                value = value.state_dict()
            # The model's tensors have their plain names, for other readers of safetensors.
            state = self._encoder.encode(value, name * (name != "model"))
            self.items[name] = {"kind": kind, "state": state}
            if is_model:
                self._of_models |= self.tensors.keys() - earlier
        self.replica = replica.describe(self.given)

    def compare(self) -> None:
        """Every replica calls it. An item that is the same as the first replica's becomes None."""
        on_all(self.collect)
        checksums.mend_rounding(
            checksums.Subject(name, held.local, "", held.layout.pieces)
            for name, held in self.tensors.items()
            if held.is_alike and not held.share
        )
        everyones = on_all(self._summarize)
        self.share = comparing.share_out(everyones)
        for name, holder in comparing.first_holders(everyones).items():
            self._encoder.credit(name, holder)
            if holder == job.ordinal():
                self.share[name] = list(self.tensors[name].layout.pieces)
        own = {name: _digest(item) for name, item in self.items.items()}
        firsts = gather_objects(own)[0]
        if job.ordinal():
            self.items |= {name: None for name in own if own[name] == firsts.get(name)}

    def copy(self, name: str, pieces: list[Piece]) -> list[Chunk]:
        return chunks_of(name, self.tensors[name], pieces, self._encoder.holders.get(name, 0))

    def _summarize(self) -> dict[str, comparing.Summary]:
        owned = objects.parameters_by_owner(self.given)
        shapes = {each.shape for some in owned.values() for each in some if is_bare(each)}

        def may_be_a_shard(name: str, held: Held) -> bool:
            """A copy of a bare shard has no layout, so only its shape gives it away."""
            if name in self._of_models or not held.local.dim():
                return False
            # Without a model, there is no telling what shapes its shards have.
            return held.local.shape in shapes or (not owned and held.local.is_floating_point())

        return {
            name: comparing.Summary.of(held, may_be_a_shard(name, held))
            for name, held in self.tensors.items()
        }


def _digest(item: Any) -> bytes:
    return hashlib.sha256(json.dumps(item).encode()).digest()
