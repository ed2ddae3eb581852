"""What users declare: each contract's terms, and the registry of them. Nothing here does I/O."""
