"""Log training metrics to TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewshift.utils.errors import require_extra
from fewshift.utils.files import translate_write_errors
from fewshift.utils.processes import get_process_group
from fewshift.utils.progress import Callback, ProgressEvent


@contextmanager
def open_tensorboard_callback(log_directory: Path | None) -> Iterator[Callback | None]:
    """Yield a logging callback, or None if `log_directory` is None or the rank is not 0."""
    if log_directory is None or not get_process_group().is_leader:
        yield None
        return
    require_extra("tensorboard", "--tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    def write_scalars(event: ProgressEvent) -> None:
        for name, value in event.values.items():
            writer.add_scalar(name, value, event.step)

    with translate_write_errors(log_directory):
        writer = SummaryWriter(str(log_directory))
    with writer:
        yield write_scalars
