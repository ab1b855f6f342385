"""Finding the models and parameters that reproduce a dump, or that a function follows."""
