"""Files and databases: bytes to arrays and back. Nothing here knows a layer or a net."""
