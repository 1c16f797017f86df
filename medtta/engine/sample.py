"""Which radiographs are learned from together."""

from collections.abc import Hashable

from medtta.adaptation.base import SAMPLE
from medtta.engine.case import Case
from medtta.settings import Episode


class Sample:
    """The distinct cases of lowest rank, as many as a fit takes. The order in which they come makes no difference."""

    def __init__(self) -> None:
        self._ranked: dict[int, tuple[str, Case]] = {}

    def offer(self, case: Case, rank: str) -> None:
        if case.fingerprint not in self._ranked or rank < self._ranked[case.fingerprint][0]:
            self._ranked[case.fingerprint] = rank, case
        if len(self._ranked) > SAMPLE:
            del self._ranked[max(self._ranked, key=lambda key: self._ranked[key][0])]

    @property
    def lacking(self) -> int:
        return SAMPLE - len(self._ranked)

    @property
    def cases(self) -> list[Case]:
        return [case for _, case in self._ranked.values()]


def episode_of(episode: Episode, study_uid: str) -> Hashable:
    """Equal for the radiographs of a scanner that share a state. One without a study is a study of its own."""
    return {"image": object(), "study": study_uid or object()}.get(episode)
