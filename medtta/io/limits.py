"""How large an input may be. Each limit is checked before the memory is asked for."""

from medtta.errors import NotRadiograph, Unreadable

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 512 * 2**20
MIN_SIDE = 32
MAX_DECODE_SECONDS = 60


def check_shape(rows: int, columns: int) -> None:
    if rows * columns > MAX_PIXELS:
        raise Unreadable(f"{columns} x {rows} pixels is past the limit of {MAX_PIXELS // 10**6} million")
    if min(rows, columns) < MIN_SIDE:
        raise NotRadiograph(f"{columns} x {rows} pixels is too small for a radiograph")


def check_bytes(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Unreadable(f"the file holds more than the limit of {MAX_FILE_BYTES // 2**20} MB")
