"""`parallelize`, with a folder for each axis of the mesh."""
