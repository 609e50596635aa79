"""How a caller follows the work."""


class Progress:
    """Does nothing. Override what you want to hear of."""

    def planned(self, runs: int) -> None:
        """This many more runs will be made."""

    def working(self, what: str) -> None:
        """What is being worked on."""

    def finished(self) -> None:
        """One run is done."""

    def printed(self, run: str, text: str) -> None:
        """The script of this run printed something."""

    def note(self, text: str) -> None:
        """Something that the user should know, but that is no part of the report."""
