"""From a user's files to a problem. Only this package guesses what a tensor is."""
