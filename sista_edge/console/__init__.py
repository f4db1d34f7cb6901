"""Terminal output: result formatters, progress display and error reporting."""
