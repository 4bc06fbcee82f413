"""How histories are laid out for the model: visits, rows of events, and the windows that examples see."""
