"""Long runs that write files and resume."""
