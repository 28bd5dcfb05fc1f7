"""How a case ends."""

from enum import StrEnum


class Status(StrEnum):
    """benchdnn's statuses."""

    PASSED = "PASSED"
    INITIALIZED = "INITIALIZED"
    EXECUTED = "EXECUTED"
    LISTED = "LISTED"
    MISTRUSTED = "MISTRUSTED"
    SKIPPED = "SKIPPED"
    UNIMPLEMENTED = "UNIMPLEMENTED"
    INVALID_ARGUMENTS = "INVALID_ARGUMENTS"
    FAILED = "FAILED"
    UNTESTED_FAILED = "UNTESTED_FAILED"


class Verdict(Exception):
    """Raised to end a case early, with a short `reason` and a longer `message`."""

    def __init__(
        self, status: Status, reason: str = "", message: str = "", bad_input: bool = False
    ) -> None:
        super().__init__(status, reason, message, bad_input)
        self.status, self.reason, self.message, self.bad_input = status, reason, message, bad_input
