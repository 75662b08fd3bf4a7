"""One folder per family. The `__init__` files import nothing, so `spec` and `plan` modules load without torch."""
