"""`stagefs report`. The build zips this package into the program, which hands it to Python."""
