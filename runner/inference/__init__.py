"""Opens a trained run to evaluate it or to predict. The task says what its outputs are."""
