"""What users declare, and what follows from it. Nothing here does I/O."""
