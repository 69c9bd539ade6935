"""The candidates for each kernel, and the choice among them."""
