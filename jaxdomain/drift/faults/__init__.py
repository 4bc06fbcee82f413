"""Finding broken input, which is refused: a change that a faulty export explains and that real users do not.

The limits here lie far beyond those at which `comparison` reports a shift.
"""
