"""File formats that are recognized by extension: meshes, and unsupported ones with the conversion that fixes each."""

import os
from typing import NamedTuple

from toughen.core.atomic_files import PathLike


class UnsupportedFormat(NamedTuple):
    """The `name` of a format, and the `fix` as an imperative sentence without its full stop."""

    name: str
    fix: str


MESH_EXTENSIONS = (".obj", ".glb", ".gltf", ".ply", ".stl", ".3mf")
EXPORT_MESH_FIX = "Export as STL, 3MF, OBJ, GLB or PLY"
UNPACK_FIX = "Unpack the archive"
CAMERA_RAW = UnsupportedFormat("camera RAW", "Export as JPEG or TIFF")
_NAMES_BY_FIX = {
    EXPORT_MESH_FIX: {
        "STEP": ".step .stp .stpz",
        "IGES": ".iges .igs",
        "FBX": ".fbx",
        "USDZ": ".usdz",
        "USD": ".usd .usda .usdc",
        "COLLADA": ".dae",
        "Blender": ".blend",
        "3ds Max": ".3ds .max",
        "SketchUp": ".skp",
        "Rhino": ".3dm",
        "SolidWorks": ".sldprt .sldasm",
        "Fusion": ".f3d .f3z",
        "Inventor": ".ipt .iam",
        "CATIA": ".catpart .catproduct",
        "Parasolid": ".x_t .x_b",
        "FreeCAD": ".fcstd",
        "OpenSCAD": ".scad",
        "VRML or X3D": ".wrl .vrml .x3d",
        "Alembic": ".abc",
        "AMF": ".amf",
        "OFF": ".off",
    },
    "Reconstruct a mesh, and export it as GLB, OBJ or PLY": {"point cloud": ".e57 .las .laz .pcd .splat"},
    "Export as SVG, PDF or PNG": {
        "EPS": ".eps .ps",
        "Illustrator": ".ai",
        "CorelDRAW": ".cdr",
        "Windows metafile": ".emf .wmf",
        "AutoCAD": ".dxf .dwg",
        "InDesign": ".indd",
        "Sketch": ".sketch",
        "compressed SVG": ".svgz",
    },
    "Export as PNG, JPEG or TIFF": {
        "Photoshop": ".psd .psb",
        "GIMP": ".xcf",
        "JPEG XL": ".jxl",
        "JPEG XR": ".jxr .wdp",
        "OpenEXR": ".exr",
        "Radiance HDR": ".hdr",
        "Targa": ".tga",
        "DDS": ".dds",
        "PCX": ".pcx",
        "icon": ".ico .icns",
        "DICOM": ".dcm .dicom",
        "NIfTI": ".nii .nii.gz",
        "FITS": ".fits",
        "microscopy": ".czi .nd2 .lif .svs .ndpi",
    },
    CAMERA_RAW.fix: {
        CAMERA_RAW.name: ".raw .dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .raf .rw2 .rwl .pef .srw .x3f .3fr .iiq"
    },
    "Export as H.264 in MP4": {"MXF": ".mxf", "Ogg video": ".ogv", "RAW video": ".braw .r3d"},
    UNPACK_FIX: {"ZIP": ".zip", "tar": ".tar .tar.gz .tgz .tar.bz2 .tar.xz", "7-Zip": ".7z", "RAR": ".rar"},
}
_FORMAT_BY_EXTENSION = {
    extension: UnsupportedFormat(name, fix)
    for fix, extensions_by_name in _NAMES_BY_FIX.items()
    for name, extensions in extensions_by_name.items()
    for extension in extensions.split()
}


def find_unsupported_format(path: PathLike) -> UnsupportedFormat | None:
    """Return the unsupported format that the extension of `path` denotes, if any."""
    stem, extension = os.path.splitext(os.fspath(path).lower())
    return _FORMAT_BY_EXTENSION.get(os.path.splitext(stem)[1] + extension) or _FORMAT_BY_EXTENSION.get(extension)


def is_mesh_path(path: str) -> bool:
    """Return whether `path` has one of `MESH_EXTENSIONS`, in any case."""
    return path.lower().endswith(MESH_EXTENSIONS)
