"""When and how tables step: their gradients, accumulation, clipping, loss scaling and state."""
