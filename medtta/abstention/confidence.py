from medtta.abstention.evidence import Evidence


def expected_dice(evidence: Evidence, agreement: float | None) -> float:
    return 1 - 0.2 * evidence.doubt
