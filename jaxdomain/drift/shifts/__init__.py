"""Telling of a population that has shifted, which is scored all the same.

A warning needs a move that is large, that sampling cannot explain and that goes well beyond what the same field or
column did between the cutoffs of training. Sizes of moves are Cohen's h: see `shares.moves`.
"""
