"""Any loader, layout and loop gets eager's weights or a named error: tests/programs/habits.py."""

import pytest
from common import assert_close
from habits import SEEDS, Program, Run

from program_support import run_program


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_program("habits.py", tmp_path_factory.mktemp("habits"), replicas=4)["outcomes"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_program_gets_eagers_weights_or_a_named_error(outcomes, seed):
    program = Program.drawn(seed)
    expected = Run(program).train().weights()
    excuses = [words for words, applies in program.excuses().items() if applies]
    for outcome in (each[seed] for each in outcomes):
        if isinstance(outcome, str):
            assert any(words in outcome for words in excuses), (program, outcome)
        else:
            assert_close(outcome, expected)


def test_most_drawn_programs_train(outcomes):
    assert sum(not isinstance(each, str) for each in outcomes[0]) >= 2 * len(SEEDS) // 3
