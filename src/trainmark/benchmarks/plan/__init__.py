"""`trainmark plan`: a forecast of the layout, the time and the cost of a training."""
