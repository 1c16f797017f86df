"""One drawn chest, written in every way that a hospital might store it."""

import imagecodecs
import nibabel
import numpy as np
import SimpleITK
import tifffile
from PIL import Image
from pydicom import Dataset, dcmwrite, uid
from pydicom.encaps import encapsulate

from medtta.imaging.phantoms import chest
from medtta.synthetic.dicom import save, synthetic_dicom

PICTURE = chest(7, (301, 250))[0]
PICTURE[:2, :2], PICTURE[-2:, :2] = 0, 1
BYTES = np.rint(PICTURE * 255).astype("u1")


def stored(values, bits=12, photometric="MONOCHROME2", window=None, **tags):
    dataset = synthetic_dicom(PICTURE, "stored")
    dataset.set_pixel_data(values, photometric, bits)
    del dataset.WindowCenter, dataset.WindowWidth
    if window:
        dataset.WindowCenter, dataset.WindowWidth = window
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def scaled(low, high, dtype="u2", picture=PICTURE):
    return np.rint(low + picture * (high - low)).astype(dtype)


def compressed(dataset, syntax, encode, fragments=1):
    dataset.PixelData = encapsulate([bytes(encode(dataset.pixel_array))], fragments_per_frame=fragments)
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    return in_syntax(dataset, syntax)


def in_syntax(dataset, syntax):
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def rle(dataset):
    dataset.compress(uid.RLELossless)
    return dataset


def lut(entries, first, bits):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries) % 65536, first, bits])
    item.add_new("LUTData", "OW", np.rint(entries).astype("<u2").tobytes())
    return [item]


def palette():
    dataset = stored(255 - BYTES, 8, "PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(
            f"{colour}PaletteColorLookupTableData", "OW", (np.arange(255, -1, -1) * 257).astype("<u2").tobytes()
        )
    return dataset


def twelve(**tags):
    return stored(scaled(0, 4095), **tags)


def signed():
    return stored(scaled(-2048, 2047, "i2"))


def with_overlay_bits():
    dataset = twelve()
    dataset.PixelData = (scaled(0, 4095) | 0x8000 * (np.arange(250) % 2).astype("u2")).tobytes()
    return dataset


def rgb():
    return stored(np.stack([BYTES] * 3, -1), 8, "RGB", Modality="OT")


def lossless_jpeg(values):
    return imagecodecs.jpeg8_encode(values.view("u2") & 4095, lossless=True, predictor=1, bitspersample=12)


def j2k(values, **options):
    return imagecodecs.jpeg2k_encode(
        values, **{"codecformat": "j2k", "reversible": True, "bitspersample": 12} | options
    )


def in_high_bits(dataset):
    dataset.PixelData, dataset.HighBit = (dataset.pixel_array << 4).tobytes(), 15
    return dataset


def misdescribed(dataset, **tags):
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def with_stray_pixels(values, high):
    values = values.copy()
    values[150, 3:5] = high
    return values


def packed_lut():
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [4096, 0, 8])
    item.add_new("LUTData", "US", np.rint(RAMP**2 * 255).astype("u1").view("<u2").tolist())
    return stored(scaled(0, 4095, picture=PICTURE**0.5), VOILUTSequence=[item])


def lut_from_below_zero():
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024, "VOILUTSequence": lut(RAMP**2 * 65535, 65536 - 1024, 16)}
    return in_syntax(stored(scaled(0, 4095, picture=PICTURE**0.5), **tags), uid.ImplicitVRLittleEndian)


def unmarked_rgb_jpeg(values):
    """RGB, without the Adobe marker or the component names that would say so."""
    stream = bytearray(imagecodecs.jpeg8_encode(values, 98, colorspace="RGB", outcolorspace="RGB"))
    at = stream.index(b"\xff\xee")
    del stream[at : at + 2 + int.from_bytes(stream[at + 2 : at + 4])]
    frame, scan = stream.index(b"\xff\xc0"), stream.index(b"\xff\xda")
    stream[frame + 10 : frame + 19 : 3] = stream[scan + 5 : scan + 11 : 2] = 1, 2, 3
    return stream


def deeper(encode, syntax):
    dataset = compressed(stored(scaled(0, 8191), 13, window=(2048, 4096)), syntax, encode)
    return misdescribed(dataset, BitsStored=12, HighBit=11)


RAMP = np.linspace(0, 1, 4096)
LOGIT = np.log(PICTURE.clip(1e-3, 0.999) / (1 - PICTURE.clip(1e-3, 0.999)))
DICOMS = {
    "8 bits": lambda: stored(BYTES, 8),
    "10 bits without a window": lambda: stored(scaled(100, 900), 10),
    "16 bits": lambda: stored(scaled(0, 65535), 16),
    "monochrome1": lambda: stored(scaled(4095, 0), photometric="MONOCHROME1"),
    "monochrome1 and inverse": lambda: stored(
        scaled(4095, 0), photometric="MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "inverse alone": lambda: stored(scaled(4095, 0), PresentationLUTShape="INVERSE"),
    "signed": signed,
    "rescaled": lambda: stored(scaled(0, 2000), window=(0, 4000), RescaleSlope=2, RescaleIntercept=-2000),
    "negative slope": lambda: stored(scaled(4000, 0), RescaleSlope=-1, RescaleIntercept=4000),
    "window": lambda: stored(scaled(1000, 2000), window=(1500, 1000)),
    "several windows": lambda: stored(scaled(1000, 2000), window=([1500, 100], [1000, 50])),
    "exact window": lambda: stored(scaled(1000, 2000), window=(1500, 1000), VOILUTFunction="LINEAR_EXACT"),
    "sigmoid": lambda: stored(np.rint(2000 + 250 * LOGIT).astype("u2"), window=(2000, 1000), VOILUTFunction="SIGMOID"),
    "zero width": lambda: twelve(window=(2048, 0)),
    "empty function": lambda: twelve(window=(2048, 4096), VOILUTFunction=""),
    "voi lut": lambda: stored(scaled(0, 4095, picture=PICTURE**0.5), VOILUTSequence=lut(RAMP**2 * 65535, 0, 16)),
    "long 8-bit voi lut": lambda: twelve(VOILUTSequence=lut(RAMP * 255, 0, 8)),
    "modality lut": lambda: stored(scaled(4195, 100), 14, ModalityLUTSequence=lut((1 - RAMP) * 65535, 100, 16)),
    "overlay bits": with_overlay_bits,
    "packed voi lut": packed_lut,
    "voi lut from below zero": lut_from_below_zero,
    "high bit 15": lambda: in_high_bits(twelve(window=(2048, 4096))),
    "signed, high bit 15": lambda: in_high_bits(signed()),
    "wrong high bit": lambda: twelve(HighBit=15),
    "too few bits stored": lambda: misdescribed(stored(scaled(0, 16383), 14), BitsStored=12, HighBit=11),
    "window that misses": lambda: stored(scaled(10000, 20000), 16, window=(3000, 2000)),
    "window far too wide": lambda: stored(scaled(0, 1023), 16, window=(32768, 65536)),
    "only the second window fits": lambda: stored(scaled(1000, 2000), window=([100, 1500], [50, 1000])),
    "hot pixels": lambda: stored(with_stray_pixels(scaled(0, 4095), 65535), 16),
    "jpeg 2000 deeper than its header": lambda: deeper(lambda it: j2k(it, bitspersample=13), uid.JPEG2000Lossless),
    "jpeg-ls deeper than its header": lambda: deeper(imagecodecs.jpegls_encode, uid.JPEGLSLossless),
    "jpeg with padding": lambda: compressed(
        twelve(), uid.JPEGLosslessSV1, lambda it: bytes(lossless_jpeg(it)) + bytes(5000)
    ),
    "jpeg of unmarked rgb": lambda: compressed(rgb(), uid.JPEGBaseline8Bit, unmarked_rgb_jpeg),
    "flip already applied": lambda: twelve(FieldOfViewHorizontalFlip="YES"),
    "secondary capture": lambda: twelve(Modality="", SOPClassUID=uid.SecondaryCaptureImageStorage),
    "rgb": rgb,
    "palette": palette,
    "implicit": lambda: in_syntax(twelve(), uid.ImplicitVRLittleEndian),
    "deflated": lambda: in_syntax(twelve(), uid.DeflatedExplicitVRLittleEndian),
    "rle": lambda: rle(twelve()),
    "rle signed": lambda: rle(signed()),
    "rle rgb": lambda: rle(rgb()),
    "jpeg": lambda: compressed(stored(BYTES, 8), uid.JPEGBaseline8Bit, lambda it: imagecodecs.jpeg8_encode(it, 98)),
    "jpeg rgb": lambda: compressed(rgb(), uid.JPEGBaseline8Bit, lambda it: imagecodecs.jpeg8_encode(it, 98)),
    "jpeg 12": lambda: compressed(
        twelve(), uid.JPEGExtended12Bit, lambda it: imagecodecs.jpeg8_encode(it, 98, bitspersample=12)
    ),
    "jpeg lossless in fragments": lambda: compressed(twelve(), uid.JPEGLosslessSV1, lossless_jpeg, fragments=3),
    "jpeg lossless signed": lambda: compressed(signed(), uid.JPEGLossless, lossless_jpeg),
    "jpeg-ls": lambda: compressed(twelve(), uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "jpeg 2000": lambda: compressed(twelve(), uid.JPEG2000Lossless, j2k),
    "jpeg 2000 signed": lambda: compressed(signed(), uid.JPEG2000Lossless, j2k),
    "jpeg 2000 in a jp2 box": lambda: compressed(twelve(), uid.JPEG2000, lambda it: j2k(it, codecformat="jp2")),
    "jpeg 2000 of one resolution": lambda: compressed(twelve(), uid.JPEG2000, lambda it: j2k(it, resolutions=1)),
    "htj2k": lambda: compressed(twelve(), uid.HTJ2KLossless, lambda it: imagecodecs.htj2k_encode(it, reversible=True)),
}


def bare(path, implicit):
    dataset = twelve()
    del dataset.file_meta
    dcmwrite(path, dataset, implicit_vr=implicit, little_endian=True)


def without_start(path, length):
    save(twelve(), path)
    path.write_bytes(path.read_bytes()[length:])


def big_endian(path):
    dataset = in_syntax(twelve(), uid.ExplicitVRBigEndian)
    dataset.PixelData = scaled(0, 4095, ">u2").tobytes()
    dcmwrite(path, dataset, enforce_file_format=True)


def turned_jpeg(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(BYTES)).save(path, quality=98, exif=exif)


def palette_png(path):
    image = Image.fromarray(255 - BYTES)
    image.putpalette([255 - level for level in range(256) for _ in range(3)])
    image.save(path)


def rgba_png(path):
    Image.fromarray(np.stack([np.full_like(BYTES, 255)] * 3 + [BYTES], -1)).save(path)


WRITERS = {f"{name}.dcm": lambda path, make=make: save(make(), path) for name, make in DICOMS.items()} | {
    "bare implicit": lambda path: bare(path, implicit=True),
    "bare explicit.txt": lambda path: bare(path, implicit=False),
    "no preamble": lambda path: without_start(path, 132),
    "only the prefix": lambda path: without_start(path, 128),
    "big endian.IMA": big_endian,
    "16 bits.png": lambda path: Image.fromarray(scaled(0, 65535)).save(path),
    "12 bits.png": lambda path: Image.fromarray(scaled(0, 4095)).save(path),
    "hot pixels.png": lambda path: Image.fromarray(with_stray_pixels(scaled(0, 4095), 65535)).save(path),
    "16 bits.tif": lambda path: Image.fromarray(scaled(0, 65535)).save(path),
    "float.TIFF": lambda path: Image.fromarray(PICTURE).save(path),
    "white is zero.tif": lambda path: tifffile.imwrite(path, scaled(65535, 0), photometric="miniswhite"),
    "8 bits.bmp": lambda path: Image.fromarray(BYTES).save(path),
    "itk.mha": lambda path: SimpleITK.WriteImage(SimpleITK.GetImageFromArray(scaled(0, 4095)), path),
    "itk.nrrd": lambda path: SimpleITK.WriteImage(SimpleITK.GetImageFromArray(scaled(-900, 900, "i2")[None]), path),
    "palette.png": palette_png,
    "rgba.PNG": rgba_png,
    "turned.jpg": turned_jpeg,
    "float.nii.gz": lambda path: nibabel.save(nibabel.Nifti1Image(PICTURE.T * 900 - 300, np.eye(4)), path),
    "one slice.nii": lambda path: nibabel.save(nibabel.Nifti1Image(BYTES.T[..., None], np.eye(4)), path),
}
