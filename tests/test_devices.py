import pytest
import torch
from helpers import dice, mask_of

import medtta

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("method", ["auto", "tent"])
def test_batches_and_mixed_precision_give_the_plain_cpus_masks(export, tmp_path, device, method):
    plain = medtta.adapt(
        export / "dicom", tmp_path / "plain", method=method, device="cpu", config={"mixed_precision": False}
    )
    fast = medtta.adapt(
        export / "dicom",
        tmp_path / "fast",
        method=method,
        device=device,
        config={"batch_size": 4, "mixed_precision": True},
    )
    assert min(dice(mask_of(plain, it.file), mask_of(fast, it.file)) for it in plain.results) > 0.995


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_an_error(export, tmp_path):
    with pytest.raises(medtta.MedttaError, match="no GPU"):
        medtta.adapt(export / "dicom", tmp_path / "run", device="cuda")
