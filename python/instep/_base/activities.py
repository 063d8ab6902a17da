"""Names the library call that makes a new program, and the cure in that library's terms."""

import sys
import threading
import traceback

_PAD = "pass pad_to_multiple_of=64 to the data collator"
_GENERATE = (
    "generate",
    'pass cache_implementation="static", pad prompts with the tokenizer\'s pad_to_multiple_of=64, '
    "and leave out beams and penalties, which read all the tokens so far",
)
_EVALUATE = (
    "Trainer's evaluation",
    f"{_PAD}, and eval_do_concat_batches=False to TrainingArguments",
)
_METRIC = (
    "torchmetrics",
    "give the metric thresholds=, if it takes them, or else compute_on_cpu=True",
)
# By top-level package and function.
_ACTIVITIES = {
    ("transformers", "generate"): _GENERATE,
    ("transformers", "evaluation_loop"): _EVALUATE,
    ("transformers", "train"): ("Trainer.train", f"{_PAD}, or to TRL's SFTConfig"),
    ("torchmetrics", "wrapped_func"): _METRIC,
    ("torchmetrics", "forward"): _METRIC,
}


def current_activity() -> tuple[str, str]:
    """The innermost one's name and cure. Both may be empty."""
    # Autograd's own thread has no other frames.
    frame = sys._getframe().f_back or sys._current_frames().get(threading.main_thread().ident or 0)
    for each, _ in traceback.walk_stack(frame):
        package = str(each.f_globals.get("__name__")).partition(".")[0]
        if activity := _ACTIVITIES.get((package, each.f_code.co_name)):
            return activity
    if "transformers" in sys.modules:
        return "", "pad to a few sizes, as a tokenizer or collator does with pad_to_multiple_of=64"
    return "", ""
