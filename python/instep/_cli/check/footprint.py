"""What a program takes of a device's memory, by the compiler's account of each of its pieces."""

from dataclasses import dataclass

from instep._cli.check.compiler import Compiler, Overflow, Refusal
from instep._cli.check.findings import Program


@dataclass(frozen=True)
class Footprint:
    # In bytes, by name.
    parts: dict[str, int]
    # If not, it was too large to compile, and takes more.
    is_exact: bool = True

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def footprint_of(program: Program, compiler: Compiler) -> Footprint | Refusal:
    def at_least(needed: int) -> Footprint:
        return Footprint({"program": needed, "other_arrays": program.other_bytes}, is_exact=False)

    if (least := program.input_bytes + program.new_output_bytes) > compiler.slice.device_bytes:
        return at_least(least)  # The compiler would try for long.
    costs, peak = [], (0, 0)
    for text, party_size, held in program.pieces:
        cost = compiler.compile(text, party_size)
        if isinstance(cost, Refusal):
            return cost
        if isinstance(cost, Overflow):
            return at_least(cost.needed)
        costs.append(cost)
        peak = max(peak, (cost.outputs - cost.donated, held + cost.temporaries), key=sum)
    return Footprint(
        {
            # The compiler's count has a TPU's padding.
            "arguments": costs[0].arguments if len(costs) == 1 else program.input_bytes,
            "new_outputs": peak[0],
            "temporaries": peak[1],
            "code": sum(cost.code for cost in set(costs)),
            "other_arrays": program.other_bytes,
        }
    )
