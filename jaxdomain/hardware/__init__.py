"""Questions about accelerators: whether a run will fit and how fast it can go, and whether this machine is sound."""
