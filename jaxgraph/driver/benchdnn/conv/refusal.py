"""The verdict on valid input that asks for an absent feature."""

from jaxgraph.driver.status import Status, Verdict


def unimplemented(what: str) -> Verdict:
    return Verdict(Status.UNIMPLEMENTED, message=f"{what} is not implemented")
