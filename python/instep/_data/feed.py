"""One replica's batches of a source, on the host, and its place among them."""

import inspect
from collections.abc import Generator, Iterable, Iterator
from typing import Any, cast

from torch.utils.data import DataLoader

from instep._data.audience import Audience, Division
from instep._data.dealing import Dealer, can_deal
from instep._data.draws import Draws
from instep._data.indices import find_division, goes_by_indices
from instep._data.position import Epoch
from instep._data.stream import Stream, is_read_once
from instep._runtime import job
from instep._runtime.mesh import Mesh


class Feed:
    def __init__(
        self,
        source: Iterable[Any],
        mesh: Mesh,
        already_split: bool | None = None,
        drop_last: bool = False,
    ) -> None:
        audience = Audience.of(mesh)
        self._source, self._draws = source, Draws(source)
        self._data_size = audience.data.size
        self._epoch = Epoch()
        self._was_loaded = self._counts_source_batches = False
        self._only_pass: Generator[Any, None, None] | None = None
        indexed = cast(DataLoader[Any], source) if goes_by_indices(source) else None
        for owner in (
            source,
            getattr(source, "batch_sampler", None),
            getattr(source, "sampler", None),
        ):
            drop_last |= getattr(owner, "drop_last", False) is True and hasattr(owner, "batch_size")

        division, is_certain = None, True
        if job.world_size() == 1 or already_split is False:
            division = Division.WHOLE
        elif already_split:
            division = Division.BY_DATA_RANK
        elif indexed is not None:
            division, is_certain = find_division(indexed, self._draws, audience)
        else:
            is_certain = False

        # A lone replica deals too, so that its position means the same to any number of them.
        self._way: Dealer | Stream
        if (
            indexed is not None
            and division == Division.WHOLE
            and can_deal(indexed, self._data_size, drop_last)
        ):
            self._way = Dealer(indexed, self._draws, audience, drop_last)
        else:
            self._way = Stream(source, self._draws, audience, drop_last, division, is_certain)

    def __len__(self) -> int:
        return len(self._way)

    def __iter__(self) -> Iterator[Any]:
        # An iterator goes on where it was, and so do the batches that were read ahead of it.
        begun = None if self._was_loaded else self._only_pass
        if begun is not None and inspect.getgeneratorstate(begun) != inspect.GEN_CLOSED:
            return begun
        if not self._was_loaded:
            self._epoch, self._counts_source_batches = Epoch(), False
        self._was_loaded = False
        if isinstance(self._way, Dealer):
            return self._way.batches(self._epoch)
        batches = self._way.batches(self._epoch, self._counts_source_batches)
        self._only_pass = batches if is_read_once(self._source) else None
        return batches

    def state_dict(self) -> dict[str, Any]:
        """The position in the current epoch."""
        state = self._epoch.state_dict() | {"generators": self._draws.own_states()}
        if isinstance(self._way, Dealer):
            return state | {"ranks": None, "has_seeded_workers": self._way.has_seeded_workers}
        return state | {"ranks": self._data_size, "division": str(self._way.division or "")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration yields the rest of the saved epoch."""
        self.check_state(state)
        self._epoch, self._was_loaded = Epoch.of(state), True
        self._draws.set_own(dict(enumerate(state["generators"])))
        if isinstance(self._way, Dealer):
            self._way.has_seeded_workers = state.get("has_seeded_workers", bool(state["start"]))
        elif state["ranks"] == self._data_size and state.get("division"):
            self._way.division = self._way.division or Division(state["division"])
        else:
            self._counts_source_batches = "division" not in state
            self._epoch.taken //= self._batch_size if state["ranks"] is None else 1

    def check_state(self, state: dict[str, Any]) -> None:
        if len(state["generators"]) not in (
            self._draws.named_generators,
            len(self._draws.generators),
        ):
            raise ValueError(
                "The loader must be given the generators that the saved one was given."
            )
        if isinstance(self._way, Dealer):
            fits = state["ranks"] is None
        elif state["ranks"] is None:  # A count of samples says how many batches to skip.
            fits = self._way.division == Division.WHOLE and state["taken"] % self._batch_size == 0
        else:
            fits = state["ranks"] == self._data_size
        if state["taken"] and not fits:
            raise ValueError(
                "The loader's data is read in order, or splits itself among replicas, so it "
                "resumes only on as many as saved it. Leave the loader out of load, to start its "
                "epoch again."
            )

    @property
    def _batch_size(self) -> int:
        return getattr(self._source, "batch_size", None) or 1
