"""The logging helpers that torch_xla's training examples import."""

import time
from typing import Any


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: dict[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    for name, value in (dict_to_write or {}).items() if summary_writer else ():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer:
        summary_writer.close()


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def print_training_update(
    device: Any,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    figures = {"Loss": f"{loss:.5f}", "Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print("Training", Device=device, Epoch=epoch, Step=step, **figures)
    write_to_summary(
        summary_writer, step, {"examples/sec": rate, "average_examples/sec": global_rate}
    )


def print_test_update(
    device: Any, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    _print("Test", Device=device, Epoch=epoch, Step=step, Accuracy=accuracy)


def _print(stage: str, **fields: Any) -> None:
    given = (f"{name}={value}" for name, value in fields.items() if value is not None)
    print(stage, *given, f"Time={now()}", flush=True)
