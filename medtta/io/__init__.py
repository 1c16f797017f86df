"""Files in and out: DICOM, pictures, labels, masks and tables."""
