"""Something breaks, and the promises must hold."""
