"""A random few of the accepted radiographs, for people to check: how a site without labels learns to trust them."""

from medtta.store.index import Index

OFFERED = 10


def offered(index: Index) -> list[str]:
    """Those that nobody has decided on, by the hash of their pixels. So one that is passed over stays on offer."""
    statement = """
        SELECT min(file) FROM results INDEXED BY results_by_picture CROSS JOIN rows USING (file)
        WHERE NOT is_removed AND status = 'accepted' AND card ->> 3 = '' GROUP BY picture ORDER BY picture LIMIT ?"""
    return index.column(statement, OFFERED)


def checked(index: Index) -> list[str]:
    """Those that were decided on in a spot check. Any others were chosen by a person, and so are no random sample."""
    statement = """
        SELECT min(results.file) FROM decisions JOIN results USING (picture)
        WHERE decision ->> 'is_spot_check' AND NOT is_removed GROUP BY picture"""
    return index.column(statement)
