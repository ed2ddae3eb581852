"""How a process learns of changes, and how recently it is sure to have heard of all of them."""
