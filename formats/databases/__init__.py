"""LMDB and LevelDB databases, and the Datum records in them."""
