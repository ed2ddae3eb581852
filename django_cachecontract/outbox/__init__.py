"""The table that every change is committed to: appending, reading, numbering and pruning."""
