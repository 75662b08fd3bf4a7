"""Dense matrix product with the weights stored row by row."""
