"""Files as people save them, read as typed frames."""
