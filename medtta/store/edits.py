"""What a person means by editing, moving or removing a mask in the run folder."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from medtta.errors import MedttaError
from medtta.io.labels.reading import read_mask
from medtta.store.corrections import as_it_stands, new_decision, read_correction
from medtta.store.index import Index
from medtta.store.layout import IF_ABSTAINED, SEG, Output, suffix_of, view_name
from medtta.store.objects import add_object
from medtta.store.records import Decision, Record

BY_HAND = "(in the folder)"
"""Stands for the reviewer, who is unknown."""


def mask_places(record: Record) -> dict[str, Output]:
    """Where a person's doing counts as a decision; masks/ first."""
    folders = "masks", IF_ABSTAINED["masks"]
    return {view_name(folder, record.file, suffix_of(it)): it for folder in folders for it in record.masks}


def decision_by_hand(
    index: Index, record: Record, changed: Mapping[str, str], shown: Mapping[str, str]
) -> Decision | None:
    """`changed` names the content of those `mask_places` that differ from what was `shown`: nothing if it's gone."""
    outputs = mask_places(record)
    taken_out = {outputs[name]: "" for name, content in changed.items() if not content}
    name = next((name for name, content in changed.items() if content), next(iter(changed)))
    folder, output = name.partition("/")[0], outputs[name]
    if not changed[name]:
        comment = f"a person took its mask out of {folder}/"
        return replace(new_decision(index, record, "rejected", BY_HAND, comment), left=taken_out)

    is_new = not shown[name]
    if is_new and changed[name] in shown.values() and not index.approval(record).correction:
        comment = f"a person put its mask into {folder}/"
        return replace(new_decision(index, record, "accepted", BY_HAND, comment), left=taken_out)
    try:
        corrected = read_correction(index, record, index.run / name)
    except MedttaError as error:
        comment = f"a person's file in {folder}/ can't be its mask, and was set aside: {error}"
        return replace(new_decision(index, record, "rejected", BY_HAND, comment), left={output: ""})
    if not is_new and not corrected.changed_from(as_it_stands(index, record)):
        return None  # It was only saved again.
    decision = new_decision(index, record, "corrected", BY_HAND, f"a person edited its mask in {folder}/", corrected)
    # Their file stays in place only as a plain mask of the right size. A SEG would keep the model's UID and label.
    if output.endswith(SEG) or not np.array_equal(read_mask(index.run / name), corrected.mask(index)):
        return decision
    theirs = add_object(index.run, (index.run / name).read_bytes(), durable=True)
    return replace(decision, left={output: theirs})
