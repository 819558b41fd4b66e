"""Writing the files that the data tests read."""

import nibabel
import numpy as np
import pydicom
from etils import epath
from PIL import Image

# In every patient field, and in a volume's free text.
SECRET = "Zyx9Secret"
# DICOM's axes, as ITK writes a picture to NIfTI: columns to the left, rows to the back.
LPS = np.diag([-0.5, -0.75, 2.0, 1.0])


def write_dicom(path, pixels, photometric="MONOCHROME2", patient="1", **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, 8 * pixels.itemsize)
    dataset.PatientName, dataset.PatientID = f"{SECRET}^Ann", f"{SECRET}{patient}"
    dataset.update(fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return epath.Path(path)


def write_volume(path, slices, affine=LPS):
    image = nibabel.Nifti1Image(slices.T, affine)
    image.header["descrip"] = SECRET
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", SECRET.encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return epath.Path(path)


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return epath.Path(path)


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
