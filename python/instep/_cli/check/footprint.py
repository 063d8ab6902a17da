"""What a program takes of a device's memory, by the compiler's account of each of its pieces."""

from dataclasses import dataclass, field

from instep._cli.check.compiler import Compiler, Overflow, Refusal
from instep._cli.check.findings import Program


@dataclass(frozen=True)
class Footprint:
    # In bytes, by name.
    parts: dict[str, int]
    # If not, it was too large to compile, and takes more.
    is_exact: bool = True
    # Those that the partitioner added, as in `Program`.
    collectives: list[tuple[str, int, int, str]] = field(default_factory=list)

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def footprint_of(program: Program, compiler: Compiler) -> Footprint | Refusal:
    def at_least(needed: int) -> Footprint:
        return Footprint({"program": needed, "other_arrays": program.other_bytes}, is_exact=False)

    if (least := program.input_bytes + program.new_output_bytes) > compiler.slice.device_bytes:
        return at_least(least)  # The compiler would try for long.
    costs, peak = [], (0, 0)
    collectives = []
    for piece in program.pieces:
        cost = compiler.compile(piece)
        if isinstance(cost, Refusal):
            return cost
        if isinstance(cost, Overflow):
            return at_least(cost.needed)
        costs.append(cost)
        peak = max(
            peak, (cost.outputs - cost.donated, piece.held_bytes + cost.temporaries), key=sum
        )
        for kind, group, size, call in cost.collectives:
            collectives.append((kind, group, size, piece.places[-1 if call is None else call]))
    return Footprint(
        {
            # The compiler's count has a TPU's padding.
            "arguments": costs[0].arguments if len(costs) == 1 else program.input_bytes,
            "new_outputs": peak[0],
            "temporaries": peak[1],
            "code": sum(cost.code for cost in set(costs)),
            "other_arrays": program.other_bytes,
        },
        collectives=collectives,
    )
