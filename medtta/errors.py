"""The errors that users are meant to read."""

from medtta.reasons import Reason, because


class MedttaError(Exception):
    """Something that the user can put right. The command line prints it as one line."""


class FileProblem(MedttaError):
    """Why one file gets no mask. It costs that file's row, and stops no run."""

    code = ""
    """Of a cause that is given as text."""

    def __init__(self, cause: Reason | str) -> None:
        super().__init__(cause)
        self.reason = cause if isinstance(cause, Reason) else because(self.code, why=cause)


class NotRadiograph(FileProblem):
    """The file is sound, but is not something to segment: it is skipped."""

    code = "not_a_radiograph"


class Unreadable(FileProblem):
    """The file may be a radiograph, but its pixels can't be had: it fails."""

    code = "unreadable"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
