"""Loading of OBJ, glTF, PLY, STL and 3MF files, and rendering of the meshes in them."""
