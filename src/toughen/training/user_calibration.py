"""The arguments of the last `toughen calibrate`, which later training of the run preserves."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from toughen.core.atomic_files import encode_json
from toughen.core.errors import ToughenError, require_range
from toughen.core.progress import logger
from toughen.ood.detector import ACCEPT_RATE_LIMITS
from toughen.runs.file_names import CALIBRATION_FILE, METADATA_FILE
from toughen.training.run_records import TrainingLog


@dataclass(frozen=True)
class UserCalibration:
    """The content of `calibration.json`.

    Attributes:
        accept: The acceptance rate given to `calibrate`.
        trained_accept: The rate of the `train` command, which may be run again unchanged.
        val: The path given as `--val`, if those images alone set the threshold.
    """

    accept: float
    trained_accept: float
    val: str | None = None

    def __post_init__(self) -> None:
        require_range("accept", self.accept, *ACCEPT_RATE_LIMITS)

    @classmethod
    def load(cls, run_directory: Path) -> UserCalibration | None:
        """Read the calibration of a run.

        Args:
            run_directory: The run.

        Returns:
            The calibration, or None if `calibrate` was never run.

        Raises:
            ToughenError: If the file is damaged.
        """
        path = run_directory / CALIBRATION_FILE
        if not path.exists():
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ToughenError(f"{path} is damaged ({error}). Delete it, and calibrate again.") from error

    def serialize_files(self, metadata: dict[str, Any]) -> dict[str, bytes]:
        """Serialize the calibration and the run's metadata.

        Args:
            metadata: The content of `toughen.json`. Its rate is removed, so that no `train` command conflicts with it.

        Returns:
            The content of both files, by file name.
        """
        settings = {name: value for name, value in metadata["settings"].items() if name != "accept"}
        return {
            METADATA_FILE: encode_json(metadata | {"settings": settings}),
            CALIBRATION_FILE: encode_json(asdict(self)),
        }

    def with_training_rate(self, accept: float | None, run_directory: Path, is_up_to_date: bool) -> UserCalibration:
        """Combine the calibration with the `--accept` of `train`. Only a new rate replaces the calibrated one.

        Args:
            accept: The rate given to `train`, or None.
            run_directory: The run, for the error message.
            is_up_to_date: Whether the run needs no training.

        Returns:
            The calibration to apply after training.

        Raises:
            ToughenError: If `accept` is new and the run needs no training.
        """
        if accept is None or accept in (self.accept, self.trained_accept):
            logger.info(f"The threshold keeps the rate that `toughen calibrate` set, {self.accept:g}.")
            return self
        if is_up_to_date:
            raise ToughenError(
                f"{run_directory} is trained already. To move its threshold, run `toughen calibrate --accept`."
            )
        return replace(self, accept=accept, trained_accept=accept)

    def discard_val(self, log: TrainingLog) -> UserCalibration:
        """Return a copy without `val`, whose predictions were those of the previous model, and say so in `log`."""
        log.record_choice(f"The threshold is set to accept {100 * self.accept:g}% of known images.")
        if self.val:
            log.record_warning(
                f"The model has changed, so its threshold is no longer based on {self.val}. "
                "Run `toughen calibrate` with that --val again."
            )
        return replace(self, val=None)


def with_calibrated_rate(settings: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Return `settings` with the acceptance rate that `calibrate` stored in `run_directory`, if any."""
    calibration = UserCalibration.load(run_directory)
    return settings | {"accept": calibration.accept} if calibration else settings
