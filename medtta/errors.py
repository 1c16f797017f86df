"""The errors that users are meant to read."""


class MedttaError(Exception):
    """Something that the user can put right. The command line prints it as one line."""


class NotRadiograph(MedttaError):
    """The file is sound, but is not something to segment: it is skipped."""


class Unreadable(MedttaError):
    """The file may be a radiograph, but its pixels can't be had: it fails."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
