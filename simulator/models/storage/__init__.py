"""How users store tensors, and the way back to the logical form that models take."""
