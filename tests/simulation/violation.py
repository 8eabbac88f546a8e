"""How a check fails."""


class Violation(BaseException):
    """Not an `Exception`, so that no handler in the engine can take it for its own."""

    def __init__(self, check, detail):
        super().__init__(f"{check}: {detail}")
        self.check = check


def require(references, check, *facts):
    if not references:
        raise Violation(check, " ".join(map(repr, facts)))
