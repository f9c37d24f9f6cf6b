"""Updates of a trained model for its served copies, and the smaller types in which their rows travel."""
